//! An open image's mirroring, and what the rbd-mirror daemons report on it.

use std::ffi::c_int;

use serde::{Deserialize, Serialize};

use super::error::{Absent, CephResult, owned_string};
use super::{Image, ImageId, Pool, SnapshotKind, ffi};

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

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum SiteState {
    /// No daemon looks after the image.
    #[default]
    Down,
    /// No site is the primary, or the daemon has not looked yet.
    Unknown,
    Error,
    /// Starting, copying for the first time, or stopping.
    Changing,
    Replaying,
    Stopped,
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

/// A daemon's last report, which may be 30 s old.
#[derive(Clone, Debug, Default)]
pub struct SiteReport {
    pub state: SiteState,
    pub description: String,
    /// In seconds since 1970.
    pub time: i64,
}

#[derive(Debug, Default)]
pub struct MirrorReports {
    pub local: SiteReport,
    pub remote: Vec<SiteReport>,
}

impl Pool {
    /// In either role. It does not open the image.
    pub fn is_mirrored(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys("rbd_mirroring", &[&format!("image_{id}")], "read the list of mirrored images");
        Ok(found.if_present()?.is_some_and(|keys| !keys.is_empty()))
    }

    /// Whether mirroring is turned on image by image.
    pub fn mirrors_single_images(&self) -> CephResult<bool> {
        let mut mode = 0;
        // SAFETY: the context is open, and `mode` outlives the call.
        let status = unsafe { ffi::rbd_mirror_mode_get(self.raw(), &raw mut mode) };
        self.check(status, "read the mirroring mode").map(|_| mode == ffi::RBD_MIRROR_MODE_IMAGE)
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

    pub fn enable_mirroring(&self, mode: MirrorMode) -> CephResult<()> {
        let mode = match mode {
            MirrorMode::Snapshot => ffi::RBD_MIRROR_IMAGE_MODE_SNAPSHOT,
            MirrorMode::Journal => ffi::RBD_MIRROR_IMAGE_MODE_JOURNAL,
        };
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_mirror_image_enable2(self.raw, mode) }, "enable the mirroring of")
    }

    /// The other sites remove their copies, with their snapshots.
    pub fn disable_mirroring(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_mirror_image_disable(self.raw, force) }, "disable the mirroring of")
    }

    /// Without `force`, fails with EBUSY until the primary's demotion has begun to arrive.
    pub fn promote(&self, force: bool) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_mirror_image_promote(self.raw, force) }, "promote")
    }

    /// For snapshot mirroring.
    pub fn demotion(&self) -> CephResult<Demotion> {
        let Some(newest) = self.snapshots()?.into_iter().rfind(|snapshot| snapshot.kind == SnapshotKind::Mirror) else {
            return Ok(Demotion::Absent(None));
        };
        let (mut info, size) = (ffi::MirrorSnapshot::default(), size_of::<ffi::MirrorSnapshot>());
        // SAFETY: the image is open, and the size is that of `info`.
        let status = unsafe { ffi::rbd_snap_get_mirror_namespace(self.raw, newest.number, &raw mut info, size) };
        self.check(status, "read a mirror snapshot of")?;
        // SAFETY: librbd has filled `info`, and its strings are not used.
        unsafe { ffi::rbd_snap_mirror_namespace_cleanup(&raw mut info, size) };
        Ok(match info.state {
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED if !info.complete => Demotion::Arriving,
            ffi::RBD_SNAP_MIRROR_STATE_NON_PRIMARY_DEMOTED => Demotion::Complete,
            ffi::RBD_SNAP_MIRROR_STATE_PRIMARY_DEMOTED => Demotion::Own,
            _ => Demotion::Absent((!info.complete).then_some((newest.number, info.last_copied_object_number))),
        })
    }

    pub fn demote(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_mirror_image_demote(self.raw) }, "demote")
    }

    /// Asks rbd-mirror to remove this copy and make it anew from the primary.
    pub fn request_resync(&self) -> CephResult<()> {
        // SAFETY: the image is open.
        self.check_change(unsafe { ffi::rbd_mirror_image_resync(self.raw) }, "resync")
    }

    /// Sends the other sites the data and the metadata as they are now.
    pub fn take_mirror_snapshot(&self) -> CephResult<()> {
        let mut number = 0;
        // SAFETY: the image is open, and `number` outlives the call.
        let status = unsafe { ffi::rbd_mirror_image_create_snapshot(self.raw, &raw mut number) };
        self.check_change(status, "take a mirror snapshot of")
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
