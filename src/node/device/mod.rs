//! Turns an image into a block device: mapping the image, and opening its LUKS header.

pub mod attach;
pub mod attachment_records;
pub mod fuse_daemon;
pub mod header_writer;
pub mod protocol;
pub mod route;
pub mod unlock;
