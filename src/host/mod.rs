//! Access to the local machine: block devices, mounts, filesystems and helper programs.
//!
//! This module contains the system calls and the command lines. It asks the kernel each time and caches nothing. It
//! does not decide whether a device may be formatted, or whether a mount is the right mount. The `node` module proves
//! that before it calls this module.

mod daemon;
mod device;
pub mod filesystem;
pub mod fscrypt;
mod holders;
mod kernel;
mod key_memory;
pub mod luks;
pub mod mapping;
pub mod mount;
pub mod pid_limit;
mod program;
mod release;
mod swap;
mod sys;
pub mod throttle;

pub use daemon::StartingDaemon;
pub use device::{Device, IoCounters};
pub use kernel::{KernelVersion, could_load_module, network_outlives_container};
pub use key_memory::{random, with_key_memory};
pub use program::is_installed;
pub use release::release;
pub use sys::exit_at_once;
