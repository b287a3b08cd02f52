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
pub use sys::exit_at_once;
