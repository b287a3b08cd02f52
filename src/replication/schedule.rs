//! The mgr's schedule of mirror snapshots. Each site has its own, and acts on it while it is the primary.

use serde_json::json;

use super::member::Member;
use crate::ceph::{CephError, MirrorMode, Mirroring};
use crate::error::{Result, error};
use crate::progress::step;
use crate::volume::ReplicationClass;

impl Member<'_> {
    pub fn add_schedule(&self, class: &ReplicationClass) -> Result<()> {
        if class.schedule.is_none()
            || self.mirroring != Mirroring::Primary
            || self.stored.peek()?.mirror_mode()? != MirrorMode::Snapshot
        {
            return Ok(());
        }
        self.change_schedule("add", class).map_err(|cause| {
            error!(Unavailable, "{} is the primary, but has no schedule yet: {cause}; it takes a mgr with rbd_support, and the cap mgr 'profile rbd'", self.stored)
        })
    }

    /// One that stays does nothing while the image is not mirrored.
    pub fn remove_schedule(&self, class: &ReplicationClass) {
        if let Err(cause) = self.change_schedule("remove", class) {
            tracing::warn!("{cause}");
        }
    }

    fn change_schedule(&self, verb: &str, class: &ReplicationClass) -> Result<(), CephError> {
        let Some(schedule) = &class.schedule else { return Ok(()) };
        step(format_args!("asking the mgr to {verb} the schedule of {}", self.stored));
        let mut command = json!({
            "prefix": format!("rbd mirror snapshot schedule {verb}"),
            "level_spec": format!("{}/{}", self.stored.pool, self.stored.name),
            "interval": schedule.interval,
        });
        if let Some(time) = &schedule.start_time {
            command["start_time"] = time.as_str().into();
        }
        self.session.cluster.manager_command(&command).map(drop)
    }
}
