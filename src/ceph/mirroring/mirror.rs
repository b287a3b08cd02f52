//! An open image's mirroring, and what the rbd-mirror daemons report on it.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use crate::ceph::error::{Absent, CephResult, c_string, owned_string};
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::ceph::rbd::header::damaged;
use crate::ceph::{Image, ImageId, MirrorReports, Pool, RbdSnapshot, SiteReport, SiteState, SnapshotKind};
use crate::id::Namespace;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mirroring {
    Off,
    Primary,
    Secondary,
    /// It is being turned off, or that was cut short.
    Disabling,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum MirrorMode {
    #[default]
    Snapshot,
    Journal,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PoolMirrorMode {
    Disabled,
    Image,
    Pool,
    /// From Ceph 20: the pool has peers for its namespaces, and its own images are not mirrored.
    InitOnly,
}

/// What a secondary has of the primary's demotion.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Demotion {
    /// With how far it has come, if an ordinary snapshot is being copied.
    Absent(Option<(u64, u64)>),
    /// Nothing has come since this site's own.
    Own,
    /// Its data is still being copied. librbd would promote the torn image, and with force would not roll it back.
    Arriving,
    Complete,
}

impl Pool {
    /// In either role. It does not open the image.
    pub fn is_mirrored(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys("rbd_mirroring", &[&format!("image_{id}")], "read the list of mirrored images");
        Ok(found.if_present()?.is_some_and(|keys| !keys.is_empty()))
    }

    /// `None` for a mode of a later Ceph.
    pub fn mirror_mode(&self) -> CephResult<Option<PoolMirrorMode>> {
        let mut mode = 0;
        // SAFETY: the context is open, and `mode` outlives the call.
        self.check(unsafe { ffi::rbd_mirror_mode_get(self.raw(), &raw mut mode) }, "read the mirroring mode")?;
        // In the order of their numbers.
        let modes = [PoolMirrorMode::Disabled, PoolMirrorMode::Image, PoolMirrorMode::Pool, PoolMirrorMode::InitOnly];
        Ok(usize::try_from(mode).ok().and_then(|index| modes.get(index).copied()))
    }

    /// Whether another site may copy from this pool. A user who is confined to a namespace must assume so.
    pub fn has_mirror_peers(&self) -> CephResult<bool> {
        let Some(whole) = Self::by_number(self.cluster(), self.number(), &Namespace::default())? else {
            return Ok(false);
        };
        let (status, mut peers) = with_growing_buffer(|buffer, count| {
            let mut room = c_int::try_from(*count).unwrap_or(c_int::MAX);
            // SAFETY: the context is open, and the buffer has at least `room` entries.
            let status = unsafe { ffi::rbd_mirror_peer_site_list(whole.raw(), buffer, &raw mut room) };
            *count = usize::try_from(room).unwrap_or(0);
            status
        });
        match self.check(status, "list the mirror peers") {
            Err(cause) if cause.is_denial() => return Ok(true),
            listed => listed?,
        };
        let has_peers = peers.iter().any(|peer| peer.direction != ffi::RBD_MIRROR_PEER_DIRECTION_RX);
        // SAFETY: librbd has filled these entries, and their strings are not used.
        unsafe { ffi::rbd_mirror_peer_site_list_cleanup(peers.as_mut_ptr(), peers.len().try_into().unwrap_or(0)) };
        Ok(has_peers)
    }
}

impl Image {
    pub fn mirroring(&self) -> CephResult<Mirroring> {
        let mut info = ffi::MirrorInfo::default();
        // SAFETY: the image is open, and the size is that of `info`.
        let status = unsafe { ffi::rbd_mirror_image_get_info(self.raw, &raw mut info, size_of::<ffi::MirrorInfo>()) };
        self.check(status, "read the mirroring state of")?;
        // SAFETY: librbd has filled `info`, and its string is not used.
        unsafe { ffi::rbd_mirror_image_get_info_cleanup(&raw mut info) };
        Ok(match (info.state, info.primary) {
            (ffi::RBD_MIRROR_IMAGE_DISABLED, _) => Mirroring::Off,
            (ffi::RBD_MIRROR_IMAGE_DISABLING, _) => Mirroring::Disabling,
            (_, true) => Mirroring::Primary,
            (_, false) => Mirroring::Secondary,
        })
    }

    pub fn mirror_mode(&self) -> CephResult<MirrorMode> {
        let mut mode = 0;
        // SAFETY: the image is open, and `mode` outlives the call.
        self.check(unsafe { ffi::rbd_mirror_image_get_mode(self.raw, &raw mut mode) }, "read the mirroring mode of")?;
        Ok(if mode == ffi::RBD_MIRROR_IMAGE_MODE_JOURNAL { MirrorMode::Journal } else { MirrorMode::Snapshot })
    }

    /// Whether this is a primary clone with snapshot mirroring. rbd-mirror drops the parent's data from each object of such
    /// a clone that is first written later, and reports no error.
    pub fn is_snapshot_mirrored_clone(&self) -> CephResult<bool> {
        Ok(self.mirroring()? == Mirroring::Primary
            && self.mirror_mode()? == MirrorMode::Snapshot
            && self.parent_link()?.is_some())
    }

    pub fn enable_mirroring(&self, mode: MirrorMode) -> CephResult<()> {
        let mode = match mode {
            MirrorMode::Snapshot => ffi::RBD_MIRROR_IMAGE_MODE_SNAPSHOT,
            MirrorMode::Journal => ffi::RBD_MIRROR_IMAGE_MODE_JOURNAL,
        };
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_enable2(self.raw, mode) }, "enable the mirroring of")
    }

    /// The other sites remove their copies, with their snapshots.
    pub fn disable_mirroring(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_disable(self.raw, force) }, "disable the mirroring of")
    }

    /// Without `force`, fails with EBUSY until the primary's demotion has begun to arrive.
    pub fn promote(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_promote(self.raw, force) }, "promote")
    }

    /// For snapshot mirroring.
    pub fn demotion(&self) -> CephResult<Demotion> {
        let Some(newest) = self.snapshots()?.into_iter().rfind(|snapshot| snapshot.kind == SnapshotKind::Mirror) else {
            return Ok(Demotion::Absent(None));
        };
        let info = self.mirror_snapshot(&newest)?;
        Ok(match info.state {
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED if !info.complete => Demotion::Arriving,
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED => Demotion::Complete,
            ffi::RBD_SNAP_MIRROR_STATE_PRIMARY_DEMOTED => Demotion::Own,
            _ => Demotion::Absent((!info.complete).then_some((newest.number, info.last_copied_object_number))),
        })
    }

    /// The numbers of the mirror snapshots that another site has not let go of, oldest first. A site
    /// keeps the last that it has copied, and those that it has yet to copy.
    pub fn linked_mirror_snapshots(&self) -> CephResult<Vec<u64>> {
        let mut numbers = Vec::new();
        for snapshot in self.snapshots()?.iter().filter(|snapshot| snapshot.kind == SnapshotKind::Mirror) {
            let info = self.mirror_snapshot(snapshot).if_present()?;
            numbers.extend(info.is_some_and(|info| info.mirror_peer_uuids_count > 0).then_some(snapshot.number));
        }
        Ok(numbers)
    }

    /// Its strings have been freed.
    fn mirror_snapshot(&self, snapshot: &RbdSnapshot) -> CephResult<ffi::MirrorSnapshot> {
        let (mut info, size) = (ffi::MirrorSnapshot::default(), size_of::<ffi::MirrorSnapshot>());
        // SAFETY: the image is open, and the size is that of `info`.
        let status = unsafe { ffi::rbd_snap_get_mirror_namespace(self.raw, snapshot.number, &raw mut info, size) };
        self.check(status, "read a mirror snapshot of")?;
        // SAFETY: librbd has filled `info`, and its strings are not used.
        unsafe { ffi::rbd_snap_mirror_namespace_cleanup(&raw mut info, size) };
        Ok(info)
    }

    /// Writes the change to the image's journal too, from which other sites replay it. `None` removes the key.
    pub fn write_metadata(&self, key: &str, value: Option<&[u8]>) -> CephResult<()> {
        let (c_key, action) = (c_string(key)?, format!("journal the key {key} of"));
        let Some(value) = value else {
            // SAFETY: the image is open, and the key outlives the call.
            let removed = self.change(|| unsafe { ffi::rbd_metadata_remove(self.raw, c_key.as_ptr()) }, &action);
            return removed.if_present().map(drop);
        };
        let value = c_string(str::from_utf8(value).map_err(|_| damaged(format_args!("the value of {key}")))?)?;
        // SAFETY: the image is open, and both strings outlive the call.
        self.change(|| unsafe { ffi::rbd_metadata_set(self.raw, c_key.as_ptr(), value.as_ptr()) }, &action)
    }

    pub fn demote(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_demote(self.raw) }, "demote")
    }

    /// Asks rbd-mirror to remove this copy and make it anew from the primary.
    pub fn request_resync(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_resync(self.raw) }, "resync")
    }

    /// Sends the other sites the data and the metadata as they are now.
    pub fn take_mirror_snapshot(&self) -> CephResult<()> {
        let mut number = 0;
        // SAFETY: the image is open, and `number` outlives the call.
        let call = || unsafe { ffi::rbd_mirror_image_create_snapshot(self.raw, &raw mut number) };
        self.change(call, "take a mirror snapshot of")
    }

    /// In seconds since 1970.
    pub fn creation_time(&self) -> CephResult<i64> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the image is open, and `time` outlives the call.
        self.check(unsafe { ffi::rbd_get_create_timestamp(self.raw, &raw mut time) }, "date").map(|_| time.tv_sec)
    }

    pub fn mirror_reports(&self) -> CephResult<MirrorReports> {
        let (mut raw, size) = (ffi::MirrorStatus::default(), size_of::<ffi::MirrorStatus>());
        // SAFETY: the image is open, and the size is that of `raw`.
        let status = unsafe { ffi::rbd_mirror_image_get_global_status(self.raw, &raw mut raw, size) };
        self.check(status, "read the mirroring status of")?;
        let mut reports = MirrorReports::default();
        // SAFETY: librbd has filled that many sites. Their strings are copied, and then freed once.
        unsafe {
            for site in (0..raw.site_statuses_count as usize).map(|index| &*raw.site_statuses.add(index)) {
                let state = if site.up { site_state(site.state) } else { SiteState::Down };
                let report = SiteReport { state, description: owned_string(site.description), time: site.last_update };
                if owned_string(site.mirror_uuid).is_empty() {
                    reports.local = report
                } else {
                    reports.remote.push(report)
                }
            }
            ffi::rbd_mirror_image_global_status_cleanup(&raw mut raw);
        }
        Ok(reports)
    }
}

fn site_state(state: c_int) -> SiteState {
    match state {
        ffi::MIRROR_IMAGE_STATUS_STATE_UNKNOWN => SiteState::Unknown,
        ffi::MIRROR_IMAGE_STATUS_STATE_ERROR => SiteState::Error,
        ffi::MIRROR_IMAGE_STATUS_STATE_REPLAYING => SiteState::Replaying,
        ffi::MIRROR_IMAGE_STATUS_STATE_STOPPED => SiteState::Stopped,
        _ => SiteState::Changing,
    }
}
