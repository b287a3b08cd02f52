//! Reads and changes the mirroring of pools and images, and fetches the reports of the rbd-mirror daemons.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use crate::ceph::error::{Absent, CephResult, c_string, owned_string};
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::ceph::rbd::header::damaged;
use crate::ceph::{Image, ImageId, MirrorReports, Pool, RbdSnapshot, SiteReport, SiteState, SnapshotKind};
use crate::id::Namespace;

/// The mirroring role of an image at this site.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mirroring {
    Off,
    Primary,
    Secondary,
    /// Mirroring is being disabled, or disabling it was interrupted.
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
    /// Ceph 20 and later: the pool has peers for its namespaces, but the pool's own images are not mirrored.
    InitOnly,
}

/// How much of the primary's demotion snapshot has reached a secondary image.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Demotion {
    /// No demotion snapshot has arrived. While an ordinary mirror snapshot is being copied, the value holds the number
    /// of that snapshot and the number of the last copied object.
    Absent(Option<(u64, u64)>),
    /// The newest mirror snapshot is this site's own demotion.
    Own,
    /// The data of the demotion snapshot is still being copied. librbd would promote the inconsistent image, and even a
    /// forced promotion would not roll the image back.
    Copying,
    /// The demotion snapshot has been copied completely.
    Complete,
}

impl Pool {
    /// Returns true if the image is mirrored, as a primary or as a secondary. The image is not opened.
    pub fn is_mirrored(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys("rbd_mirroring", &[&format!("image_{id}")], "read the list of mirrored images");
        Ok(found.if_present()?.is_some_and(|keys| !keys.is_empty()))
    }

    /// Returns the pool's mirroring mode, or `None` for a mode from a later Ceph release.
    pub fn mirror_mode(&self) -> CephResult<Option<PoolMirrorMode>> {
        let mut mode = 0;
        // SAFETY: the context is open, and `mode` outlives the call.
        self.check(unsafe { ffi::rbd_mirror_mode_get(self.raw(), &raw mut mode) }, "read the mirroring mode")?;
        // The index of each mode is its number in librbd.
        let modes = [PoolMirrorMode::Disabled, PoolMirrorMode::Image, PoolMirrorMode::Pool, PoolMirrorMode::InitOnly];
        let Ok(index) = usize::try_from(mode) else { return Ok(None) };
        Ok(modes.get(index).copied())
    }

    /// Returns true if another site may copy from this pool. The answer is also true if the user may not list the
    /// peers, as is the case for a user who is confined to a namespace.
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

    /// Whether this is a primary clone with snapshot mirroring. rbd-mirror drops the parent's data from each object of
    /// such a clone that is first written later, and reports no error.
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

    /// Disables mirroring. The other sites then remove their copies of the image, including the snapshots.
    pub fn disable_mirroring(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_disable(self.raw, force) }, "disable the mirroring of")
    }

    /// Makes this image the primary. Without `force`, this fails with EBUSY until the primary's demotion has begun to
    /// arrive.
    pub fn promote(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_promote(self.raw, force) }, "promote")
    }

    /// Returns how much of the primary's demotion has arrived. This applies only to snapshot mirroring.
    pub fn demotion(&self) -> CephResult<Demotion> {
        let Some(newest) = self.snapshots()?.into_iter().rfind(|snapshot| snapshot.kind == SnapshotKind::Mirror) else {
            return Ok(Demotion::Absent(None));
        };
        let info = self.mirror_snapshot(&newest)?;
        Ok(match info.state {
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED if !info.complete => Demotion::Copying,
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED => Demotion::Complete,
            ffi::RBD_SNAP_MIRROR_STATE_PRIMARY_DEMOTED => Demotion::Own,
            _ if info.complete => Demotion::Absent(None),
            _ => Demotion::Absent(Some((newest.number, info.last_copied_object_number))),
        })
    }

    /// Returns the numbers of the mirror snapshots that are still linked to a peer, oldest first. A peer stays linked
    /// to the last snapshot that it has copied, and to the snapshots that it has yet to copy.
    pub fn linked_mirror_snapshots(&self) -> CephResult<Vec<u64>> {
        let mut numbers = Vec::new();
        for snapshot in self.snapshots()?.iter().filter(|snapshot| snapshot.kind == SnapshotKind::Mirror) {
            let Some(info) = self.mirror_snapshot(snapshot).if_present()? else { continue };
            if info.mirror_peer_uuids_count > 0 {
                numbers.push(snapshot.number);
            }
        }
        Ok(numbers)
    }

    /// Reads the state of a mirror snapshot. The strings in the result have been freed, so its pointers must not be
    /// used.
    fn mirror_snapshot(&self, snapshot: &RbdSnapshot) -> CephResult<ffi::MirrorSnapshot> {
        let mut info = ffi::MirrorSnapshot::default();
        let size = size_of::<ffi::MirrorSnapshot>();
        // SAFETY: the image is open, and the size is that of `info`.
        let status = unsafe { ffi::rbd_snap_get_mirror_namespace(self.raw, snapshot.number, &raw mut info, size) };
        self.check(status, "read a mirror snapshot of")?;
        // SAFETY: librbd has filled `info`, and its strings are not used.
        unsafe { ffi::rbd_snap_mirror_namespace_cleanup(&raw mut info, size) };
        Ok(info)
    }

    /// Sets a metadata key through librbd, which also writes the change to the image's journal for other sites to
    /// replay. The value `None` removes the key.
    pub fn write_metadata(&self, key: &str, value: Option<&[u8]>) -> CephResult<()> {
        let c_key = c_string(key)?;
        let action = format!("journal the key {key} of");
        let Some(value) = value else {
            // SAFETY: the image is open, and the key outlives the call.
            let removed = self.change(|| unsafe { ffi::rbd_metadata_remove(self.raw, c_key.as_ptr()) }, &action);
            removed.if_present()?;
            return Ok(());
        };
        let value = c_string(str::from_utf8(value).map_err(|_| damaged(format_args!("the value of {key}")))?)?;
        // SAFETY: the image is open, and both strings outlive the call.
        self.change(|| unsafe { ffi::rbd_metadata_set(self.raw, c_key.as_ptr(), value.as_ptr()) }, &action)
    }

    pub fn demote(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_demote(self.raw) }, "demote")
    }

    /// Asks rbd-mirror to remove this copy of the image, and to copy the image again from the primary.
    pub fn request_resync(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.change(|| unsafe { ffi::rbd_mirror_image_resync(self.raw) }, "resync")
    }

    /// Takes a mirror snapshot, which sends the current data and metadata to the other sites.
    pub fn take_mirror_snapshot(&self) -> CephResult<()> {
        let mut number = 0;
        // SAFETY: the image is open, and `number` outlives the call.
        let call = || unsafe { ffi::rbd_mirror_image_create_snapshot(self.raw, &raw mut number) };
        self.change(call, "take a mirror snapshot of")
    }

    /// Returns when the image was created, in seconds since 1970.
    pub fn creation_time(&self) -> CephResult<i64> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the image is open, and `time` outlives the call.
        self.check(unsafe { ffi::rbd_get_create_timestamp(self.raw, &raw mut time) }, "date")?;
        Ok(time.tv_sec)
    }

    pub fn mirror_reports(&self) -> CephResult<MirrorReports> {
        let mut raw = ffi::MirrorStatus::default();
        let size = size_of::<ffi::MirrorStatus>();
        // SAFETY: the image is open, and the size is that of `raw`.
        let status = unsafe { ffi::rbd_mirror_image_get_global_status(self.raw, &raw mut raw, size) };
        self.check(status, "read the mirroring status of")?;
        let mut reports = MirrorReports::default();
        // SAFETY: librbd has filled `site_statuses_count` sites. Their strings are copied, and then freed once.
        unsafe {
            for index in 0..raw.site_statuses_count as usize {
                let site = &*raw.site_statuses.add(index);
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
