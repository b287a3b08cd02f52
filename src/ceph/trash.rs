//! Removal of images, mostly by way of RBD's trash.

use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::encoding::{Encoder, decode_string, decode_u64};
use super::error::{Absent, CephResult, c_string, owned_string};
use super::ffi::{self, with_growing_buffer};
use super::header::{DIRECTORY, ImageId};
use super::object::WriteOp;
use super::pool::Pool;
use crate::id::ImageName;

const TRASH: &str = "rbd_trash";
const STATE_NORMAL: u8 = 0;
const STATE_MOVING: u8 = 1;
const STATE_REMOVING: u8 = 2;
const SOURCE_USER: u8 = ffi::RBD_TRASH_IMAGE_SOURCE_USER as u8;

#[derive(Clone, Debug)]
pub struct TrashEntry {
    pub id: ImageId,
    pub name: ImageName,
    pub deleted_at: SystemTime,
    /// RBD refuses to remove it before this.
    pub kept_until: SystemTime,
}

impl Pool {
    /// Succeeds on an image that is in use, too.
    pub fn move_to_trash(&self, name: &ImageName, keep: Duration) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        let status = unsafe { ffi::rbd_trash_move(self.raw(), c_name.as_ptr(), keep.as_secs()) };
        self.check_change(status, format_args!("move image {name} to the trash"))
    }

    /// The steps of [`Self::move_to_trash`], for an image with no journal, mirror or group, which
    /// librbd would open only to see that. Each step names the image's ID, so a late one misses a namesake.
    pub fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> CephResult<()> {
        let (now, action) =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), format!("move image {name} to the trash"));
        let entry = with_new_entry(Encoder::default().string(id.as_str()), name, now, keep);
        let add = WriteOp::new().call(c"rbd", c"trash_add", &entry);
        match add.apply(self, TRASH, &action) {
            // An earlier move was cut short.
            Err(cause) if cause.errno == Errno::EXIST => {}
            added => added?,
        }
        self.remove_name_object(name, id, &action)?;
        let listing = Encoder::default().string(name.as_str()).string(id.as_str());
        match WriteOp::new().call(c"rbd", c"dir_remove_image", &listing).apply(self, DIRECTORY, &action) {
            Err(cause) if !matches!(cause.errno, Errno::NOENT | Errno::STALE) => Err(cause),
            _ => self.finish_move(id),
        }
    }

    fn finish_move(&self, id: &ImageId) -> CephResult<()> {
        let change = Encoder::default().string(id.as_str()).byte(STATE_NORMAL).byte(STATE_MOVING);
        match WriteOp::new().call(c"rbd", c"trash_state_set", &change).apply(self, TRASH, "finish a trash move") {
            // It is done already.
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::STALE) => Ok(()),
            finished => finished,
        }
    }

    pub fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> CephResult<()> {
        // librbd restores nothing whose move was cut short.
        self.finish_move(id)?;
        let (c_id, c_name) = (c_string(id.as_str())?, c_string(name.as_str())?);
        // SAFETY: the context and both strings outlive the call.
        let status = unsafe { ffi::rbd_trash_restore(self.raw(), c_id.as_ptr(), c_name.as_ptr()) };
        self.check_change(status, format_args!("restore image {name} from the trash"))
    }

    /// May answer ENOENT both when it has cleared the name and when it has not.
    pub fn remove_image(&self, name: &ImageName) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        self.check_change(unsafe { ffi::rbd_remove(self.raw(), c_name.as_ptr()) }, format_args!("remove image {name}"))
    }

    /// A full pool cannot make its trash, and then librbd can remove no image from it.
    pub fn create_trash(&self) -> CephResult<()> {
        WriteOp::new().create_with_omap().apply(self, TRASH, "create the trash")
    }

    /// True from the first step of a move to the trash.
    pub fn has_trash_entry(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys(TRASH, &[&format!("id_{id}")], "read the trash").if_present()?;
        Ok(found.is_some_and(|entries| !entries.is_empty()))
    }

    /// Leaves out what rbd-mirror or a migration put there.
    pub fn trash(&self) -> CephResult<Vec<TrashEntry>> {
        // SAFETY: the buffer has room for `count` entries.
        let (status, mut raw) =
            with_growing_buffer(|buffer, count| unsafe { ffi::rbd_trash_list(self.raw(), buffer, count) });
        self.check(status, "list the trash")?;
        // SAFETY: librbd filled these entries. Their strings are copied, then freed once.
        unsafe {
            let entries =
                raw.iter().filter(|entry| entry.source == ffi::RBD_TRASH_IMAGE_SOURCE_USER).filter_map(|entry| {
                    Some(TrashEntry {
                        id: ImageId(owned_string(entry.id)),
                        name: ImageName::new(&owned_string(entry.name)).ok()?,
                        deleted_at: time(entry.deletion_time),
                        kept_until: time(entry.deferment_end_time),
                    })
                });
            let entries = entries.collect();
            ffi::rbd_trash_list_cleanup(raw.as_mut_ptr(), raw.len());
            Ok(entries)
        }
    }

    /// librbd's first step of a purge, after which it restores the image no more. False if the entry
    /// is deferred, or is no longer the one that was listed.
    pub(super) fn begin_purge(&self, entry: &TrashEntry) -> CephResult<bool> {
        let (key, action) = (format!("id_{}", entry.id), format!("begin to purge image {}", entry.id));
        let found = self.read_omap_keys(TRASH, &[&key], &action)?.remove(&key);
        let Some(value) = found.filter(|value| is_due(value, entry.deleted_at, SystemTime::now())) else {
            return Ok(false);
        };
        let change = Encoder::default().string(entry.id.as_str()).byte(STATE_REMOVING).byte(STATE_NORMAL);
        let op = WriteOp::new().assert_omap(&key, &value)?.call(c"rbd", c"trash_state_set", &change);
        match op.apply(self, TRASH, action) {
            Err(cause) if matches!(cause.errno, Errno::CANCELED | Errno::NOENT | Errno::STALE) => Ok(false),
            begun => begun.map(|()| true),
        }
    }

    /// Frees the image's space. librbd refuses while it has watchers, snapshots or a deferment.
    pub fn purge(&self, entry: &TrashEntry) -> CephResult<()> {
        match self.remove_from_trash(&entry.id) {
            // The move was cut short at its last step. librbd finishes one only by name, and
            // the name may be a newer image's by now.
            Err(cause) if cause.errno == Errno::UCLEAN && self.image_id(&entry.name)?.as_ref() != Some(&entry.id) => {
                self.finish_move(&entry.id)?;
                self.remove_from_trash(&entry.id)
            }
            outcome => outcome,
        }
    }

    /// An entry that is gone already counts as removed.
    fn remove_from_trash(&self, id: &ImageId) -> CephResult<()> {
        let c_id = c_string(id.as_str())?;
        // SAFETY: the context and the ID outlive the call.
        let status = unsafe { ffi::rbd_trash_remove(self.raw(), c_id.as_ptr(), false) };
        self.check_change(status, format_args!("purge image {id}")).if_present().map(drop)
    }
}

fn with_new_entry(request: Encoder, name: &ImageName, now: Duration, keep: Duration) -> Encoder {
    let time = |fields: Encoder, time: Duration| {
        fields.u32(time.as_secs().try_into().unwrap_or(u32::MAX)).u32(time.subsec_nanos())
    };
    let named = Encoder::default().byte(SOURCE_USER).string(name.as_str());
    request.with_struct(2, time(time(named, now), now + keep).byte(STATE_MOVING))
}

fn is_due(entry: &[u8], listed_as_deleted_at: SystemTime, now: SystemTime) -> bool {
    decode_times(entry).is_some_and(|(deleted, kept)| {
        time(deleted.as_secs().cast_signed()) == listed_as_deleted_at && SystemTime::UNIX_EPOCH + kept <= now
    })
}

/// When an entry was made, and until when it is kept.
pub(super) fn decode_times(entry: &[u8]) -> Option<(Duration, Duration)> {
    // The struct's version and length, and the source, come before the name.
    let named = entry.get(7..)?;
    let times = named.get(4 + decode_string(named)?.len()..)?;
    let at = |offset| {
        let both = decode_u64(times.get(offset..)?)?;
        Some(Duration::from_secs(both & u64::from(u32::MAX)) + Duration::from_nanos(both >> 32))
    };
    Some((at(0)?, at(8)?))
}

fn time(seconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(u32::try_from(seconds).unwrap_or(u32::MAX).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_entry_is_due_and_only_when_its_time_is_up() {
        let name = ImageName::new("v").unwrap();
        let entry = with_new_entry(Encoder::default(), &name, Duration::from_millis(100_500), Duration::from_secs(60));
        assert!(is_due(entry.as_bytes(), time(100), time(161)));
        assert!(!is_due(entry.as_bytes(), time(100), time(160)));
        assert!(!is_due(entry.as_bytes(), time(99), time(161)));
        assert!(!is_due(&entry.as_bytes()[..20], time(100), time(161)));
    }
}
