//! The mgr's schedule of mirror snapshots. Each site has its own, and acts on it while it is the primary.

use rustix::io::Errno;
use serde_json::json;

use super::member::Member;
use crate::ceph::{CephError, MirrorMode, Mirroring};
use crate::error::{Result, error};
use crate::params::ReplicationClass;
use crate::progress::step;

pub fn add_schedule(member: &Member<'_>, class: &ReplicationClass) -> Result<()> {
    if class.schedule.is_none()
        || member.mirroring != Mirroring::Primary
        || member.image.peek()?.mirror_mode()? != MirrorMode::Snapshot
    {
        return Ok(());
    }
    change_schedule(member, "add", class).map_err(|cause| {
        error!(Unavailable, "{} is the primary, but has no schedule yet: {cause}; it takes a mgr with rbd_support, and the cap mgr 'profile rbd'", member.image)
    })
}

/// One that stays does nothing while the image is not mirrored.
pub fn remove_schedule(member: &Member<'_>, class: &ReplicationClass) {
    if let Err(cause) = change_schedule(member, "remove", class) {
        tracing::warn!("{cause}");
    }
}

fn change_schedule(member: &Member<'_>, verb: &str, class: &ReplicationClass) -> Result<(), CephError> {
    let Some(schedule) = &class.schedule else { return Ok(()) };
    step(format_args!("asking the mgr to {verb} the schedule of {}", member.image));
    let mut command = json!({
        "prefix": format!("rbd mirror snapshot schedule {verb}"),
        "level_spec": format!("{}/{}", member.image.pool, member.image.name),
        "interval": schedule.interval,
    });
    let mut send = |start_time: Option<String>| {
        if let Some(time) = start_time {
            command["start_time"] = time.into();
        }
        member.session.cluster.manager_command(&command).map(drop)
    };
    match send(schedule.start_time.clone()) {
        Err(cause) if cause.errno == Errno::INVAL && schedule.start_time.is_some() => send(schedule.other_start_time()),
        sent => sent,
    }
}
