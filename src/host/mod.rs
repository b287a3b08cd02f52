//! This machine: block devices, mounts, filesystems and helper programs.

mod device;
pub mod filesystem;
mod kernel;
pub mod mapping;
pub mod mount;
pub mod pid_limit;
mod program;
mod sys;
pub mod throttle;

pub use device::{Device, Traffic};
pub use kernel::{Version, could_load_module, network_outlives_container};
pub use program::is_installed;
pub use sys::exit_at_once;
