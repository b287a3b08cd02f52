//! The operations that mirror volumes to another site, alone or in groups.
//!
//! A volume's record says who owns its replication, and is mirrored with the image. Whether a volume is the primary or
//! a secondary is always read from Ceph. The other site may be down, and its status reports are up to 30 s old.

mod calls;
mod demotion_proof;
mod group;
mod locked_group;
mod member;
mod new_primary;
mod progress;
mod promotion;
mod promotion_proof;
mod records;
mod roles;
mod schedule;

pub use calls::{
    demote_replica, disable_replication, enable_replication, promote_replica, replicated_volumes, replication_info,
    resync_replica,
};
pub use group::{VolumeGroup, create_group, delete_group, get_group, list_groups, modify_group};
pub use progress::{ReplicationHealth, SyncInfo};
pub use promotion::Promotion;

use crate::config::Secrets;
use crate::id::{ClusterId, GroupId, VolumeRef};
use crate::params::ReplicationClass;

/// The volume or volume group that a replication request is about.
pub enum ReplicationSubject {
    Volume(VolumeRef),
    Group(GroupId),
}

impl ReplicationSubject {
    pub fn cluster(&self) -> &ClusterId {
        match self {
            Self::Volume(volume) => volume.cluster(),
            Self::Group(group) => &group.cluster,
        }
    }
}

/// The arguments that all calls of the replication service share.
pub struct ReplicationRequest {
    pub subject: ReplicationSubject,
    /// The ID by which the caller names this replication. The ID may be empty.
    pub replication_id: String,
    pub class: ReplicationClass,
    pub force: bool,
    pub secrets: Secrets,
}
