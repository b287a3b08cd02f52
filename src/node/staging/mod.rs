//! Staging and unstaging a volume on this node.

pub mod inherited;
pub mod readiness;
pub mod restage;
pub mod source;
pub mod stage;
pub mod staging_dir;
pub mod unstage;
