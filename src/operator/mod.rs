//! What the operator's commands find out and do.

mod persistent_volumes;
mod scope;
mod takeover;

pub use persistent_volumes::PersistentVolumes;
pub use scope::Scope;
pub use takeover::takeover_check;
