//! This machine: block devices, mounts, filesystems and helper programs.

mod device;
pub mod filesystem;
mod kernel;
mod key_memory;
pub mod luks;
pub mod mapping;
pub mod mount;
pub mod pid_limit;
mod program;
mod sys;
pub mod throttle;

pub use device::{Device, Traffic};
pub use kernel::{Version, could_load_module, network_outlives_container};
pub use key_memory::with_key_memory;
pub use program::is_installed;
pub use sys::exit_at_once;
