//! What the operator's commands find out and do.

mod catalogue;
mod doctor;
mod import;
mod inspect;
mod machine;
mod manifests;
mod persistent_volumes;
mod recover;
mod scope;
mod takeover;

pub use catalogue::{Summary, find_volume, volumes};
pub use doctor::doctor;
pub use import::{Import, import};
pub use inspect::inspect;
pub use manifests::{KubernetesOptions, kubernetes_list, nomad_spec};
pub use persistent_volumes::PersistentVolumes;
pub use recover::{Recovered, recover};
pub use scope::Scope;
pub use takeover::takeover_check;
