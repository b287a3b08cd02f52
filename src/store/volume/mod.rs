//! A volume's image, its record, and the other metadata that the driver keeps on the image.

pub mod cache;
pub mod formatting;
pub mod image;
pub mod journaled;
pub mod luks_header;
pub mod record;
pub mod removal;
pub mod repair;
pub mod scan;
pub mod side_key;
pub mod templates;
pub mod temporary_parent;
pub mod torn_copy;
pub mod usage;
