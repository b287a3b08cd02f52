//! The periodic tasks that look after the volumes which are staged on this node.

pub mod limits;
pub mod nbd_image;
pub mod nbd_reattach;
pub mod record_mappings;
