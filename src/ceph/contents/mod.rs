//! The data of an image: where the image has data, what has changed, and the bytes themselves.

pub mod data;
pub mod data_objects;
pub mod footprint;
pub mod rollback;
