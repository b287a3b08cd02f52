//! CSI IDs and the names inside them. `docs/formats.md` specifies them; none of it may change.

mod digest;
mod group;
mod names;
mod snapshot;
mod token;
mod volume;

pub use digest::{digest, hex};
pub use group::GroupId;
pub use names::{ClusterId, ImageName, InstanceId, NamePrefix, Namespace, PoolName};
pub use snapshot::{GroupSnapshotId, SnapshotId, SnapshotKey};
pub use token::{Generation, PoolNumber, Token};
pub use volume::{ImageRef, VolumeId};
