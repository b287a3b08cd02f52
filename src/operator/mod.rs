//! What the operator's commands find out and do.
//!
//! This module owns their findings and the fields of their JSON output; `cli` prints them. A driver may be running at the
//! same time, so a command that changes a volume takes the same locks as a call.

mod bundle;
mod catalogue;
mod classes;
mod create_only;
mod doctor;
mod flatten;
pub mod hand_back;
mod import;
mod inspect;
mod listing;
mod machine;
mod manifests;
mod membership;
mod moving;
mod naming;
mod objects;
mod orphans;
mod overwrite;
mod persistent_volumes;
mod plan;
mod probe;
mod purge;
mod recover;
mod release;
mod revert;
mod scope;
mod snapshots;
mod survey;
mod takeover;
mod undelete;
mod usage;

pub use bundle::bundle;
pub use catalogue::{Found, Summary, own_volumes, volumes};
pub use classes::check_classes;
pub use create_only::protect_existing_objects;
pub use doctor::doctor;
pub use flatten::flatten;
pub use import::{Import, Luks, import, undo_import};
pub use inspect::inspect;
pub use listing::{ListedVolume, list_volumes};
pub use manifests::{KubernetesOptions, kubernetes_list, nomad_list, nomad_spec};
pub use membership::Membership;
pub use moving::{Move, MoveRequest, Outcome, cancel_move, empty_pool, move_volume};
pub use naming::{Prefer, VolumeName, adopted, find_volume};
pub use objects::Objects;
pub use persistent_volumes::PersistentVolume;
pub use plan::{ImageReference, plan_takeover};
pub use purge::purge;
pub use recover::{Recovered, recover};
pub use release::{NodeRelease, release, release_nodes};
pub use revert::{forget_reverts, revert};
pub use scope::Scope;
pub use snapshots::{ListedSnapshot, SnapshotSummary, search_snapshots};
pub use takeover::takeover_check;
pub use undelete::undelete;
pub use usage::{Sums, usage};
