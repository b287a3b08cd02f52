//! Operations on plain RADOS objects.

pub mod batch;
pub mod encoding;
pub mod object;
pub mod object_list;
pub mod omap;
pub mod values;
