//! Removal of images, mostly by way of RBD's trash.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::header::{DIRECTORY, ImageId, name_removal, unless_gone};
use crate::ceph::error::{Absent, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{Encoder, decode_string, decode_u64};
use crate::ceph::rados::object::WriteOp;
use crate::id::ImageName;

pub const TRASH: &str = "rbd_trash";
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
    pub(in crate::ceph) fn move_to_trash(&self, name: &ImageName, keep: Duration) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        let call = || unsafe { ffi::rbd_trash_move(self.raw(), c_name.as_ptr(), keep.as_secs()) };
        self.change(call, format_args!("move image {name} to the trash"))
    }

    /// The steps of [`Self::move_to_trash`], for an image with no journal, mirror or group, which
    /// librbd would open only to see that. Each step names the image's ID, so a late one misses a namesake.
    pub(in crate::ceph) fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> CephResult<()> {
        let (now, action) =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), format!("move image {name} to the trash"));
        let entry = with_new_entry(Encoder::default().string(id.as_str()), name, now, keep);
        let add = WriteOp::new().call(c"rbd", c"trash_add", &entry);
        match add.apply(self, TRASH, &action) {
            // An earlier move was cut short.
            Err(cause) if cause.errno == Errno::EXIST => {}
            added => added?,
        }
        let listing = Encoder::default().string(name.as_str()).string(id.as_str());
        let unlist = WriteOp::new().call(c"rbd", c"dir_remove_image", &listing);
        let both = [(name_removal(id), &*format!("rbd_id.{name}")), (unlist, DIRECTORY)];
        let [unlinked, unlisted] = WriteOp::apply_both(self, both, &action)?;
        unless_gone(unlinked)?;
        match unlisted {
            Err(cause) if !matches!(cause.errno, Errno::NOENT | Errno::STALE) => Err(cause),
            // The purge follows at once, and takes the last step.
            _ if keep.is_zero() => Ok(()),
            _ => self.finish_move(id),
        }
    }

    /// Removes what is left of the name of an entry whose move has not ended. False if the directory still has the image.
    fn clear_unlisted_name(&self, entry: &TrashEntry) -> CephResult<bool> {
        if self.image_id(&entry.name)?.as_ref() == Some(&entry.id) {
            return Ok(false);
        }
        let link = self.read_start(&format!("rbd_id.{}", entry.name), "look for a stale name").if_present()?;
        link.map_or(Ok(()), |_| self.remove_name_object(&entry.name, &entry.id, "finish a trash move")).map(|()| true)
    }

    fn finish_move(&self, id: &ImageId) -> CephResult<()> {
        let change = Encoder::default().string(id.as_str()).byte(STATE_NORMAL).byte(STATE_MOVING);
        match WriteOp::new().call(c"rbd", c"trash_state_set", &change).apply(self, TRASH, "finish a trash move") {
            // It is done already.
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::STALE) => Ok(()),
            finished => finished,
        }
    }

    pub(in crate::ceph) fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> CephResult<()> {
        // librbd restores nothing whose move was cut short.
        self.finish_move(id)?;
        let (c_id, c_name) = (c_string(id.as_str())?, c_string(name.as_str())?);
        // SAFETY: the context and both strings outlive the call.
        let call = || unsafe { ffi::rbd_trash_restore(self.raw(), c_id.as_ptr(), c_name.as_ptr()) };
        self.change(call, format_args!("restore image {name} from the trash"))
    }

    /// May answer ENOENT both when it has cleared the name and when it has not.
    pub(in crate::ceph) fn remove_image(&self, name: &ImageName) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        self.change(|| unsafe { ffi::rbd_remove(self.raw(), c_name.as_ptr()) }, format_args!("remove image {name}"))
    }

    /// Returns the attributes of the trash object. RBD itself uses none.
    pub fn trash_attributes(&self) -> CephResult<BTreeMap<String, Vec<u8>>> {
        Ok(self.xattrs(TRASH, "read the trash").if_present()?.unwrap_or_default())
    }

    /// Sets an attribute of the trash object, and creates the object if it is missing.
    pub fn set_trash_attribute(&self, name: &str, value: &str) -> CephResult<()> {
        WriteOp::new().create_with_omap().set_xattr(name, value)?.apply(self, TRASH, "mark the trash")
    }

    /// Like [`Self::set_trash_attribute`], but does nothing if this connection has set the attribute before.
    pub fn set_trash_attribute_once(&self, name: &str, value: &str) -> CephResult<()> {
        let attribute = (self.number(), self.namespace().clone(), name.to_owned());
        if self.cluster().marked.lock().contains(&attribute) {
            return Ok(());
        }
        WriteOp::new().create_with_omap().set_xattr(name, value)?.apply(self, TRASH, "create the trash")?;
        self.cluster().marked.lock().insert(attribute);
        Ok(())
    }

    /// True from the first step of a move to the trash.
    pub fn has_trash_entry(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys(TRASH, &[&format!("id_{id}")], "read the trash").if_present()?;
        Ok(found.is_some_and(|entries| !entries.is_empty()))
    }

    /// Leaves out what rbd-mirror or a migration put there.
    pub fn trash(&self) -> CephResult<Vec<TrashEntry>> {
        let entries = self.read_omap_prefix(TRASH, "id_", "list the trash").if_present()?.unwrap_or_default();
        Ok(entries.iter().filter_map(|(id, value)| decode_entry(id, value)).collect())
    }

    /// Likewise.
    pub fn trash_entry(&self, id: &ImageId) -> CephResult<Option<TrashEntry>> {
        let found = self.read_omap_keys(TRASH, &[&format!("id_{id}")], "read the trash").if_present()?;
        Ok(found.and_then(|entries| decode_entry(id.as_str(), entries.values().next()?)))
    }

    /// Lets the entry be purged at once, by setting the end of its deferment to the time of its deletion. librbd has no
    /// call for this. It does nothing if the trash has no such entry.
    pub fn end_deferment(&self, id: &ImageId) -> CephResult<()> {
        let key = format!("id_{id}");
        let old = self.read_note(TRASH, &key)?;
        // An entry that can be decoded has both times.
        let (Some(_), Some(deleted_at)) = (decode_entry(id.as_str(), &old), offset_of_times(&old)) else {
            return Ok(());
        };
        let mut new = old.clone();
        new.copy_within(deleted_at..deleted_at + 8, deleted_at + 8);
        self.swap_note(TRASH, &key, &old, Some(&new))
    }

    /// librbd's last step of a purge.
    pub(in crate::ceph) fn end_purge(&self, id: &ImageId) -> CephResult<()> {
        let op = WriteOp::new().call(c"rbd", c"trash_remove", &Encoder::default().string(id.as_str()));
        op.apply(self, TRASH, format_args!("purge image {id}")).if_present().map(drop)
    }

    /// librbd's first step of a purge, after which it restores the image no more. False if the entry
    /// is deferred, or is no longer the one that was listed.
    pub(in crate::ceph) fn begin_purge(&self, entry: &TrashEntry) -> CephResult<bool> {
        let (key, action) = (format!("id_{}", entry.id), format!("begin to purge image {}", entry.id));
        let found = self.read_omap_keys(TRASH, &[&key], &action)?.remove(&key);
        let Some(value) = found.filter(|value| is_due(value, entry.deleted_at, SystemTime::now())) else {
            return Ok(false);
        };
        let is_moving = value.last() == Some(&STATE_MOVING) && self.clear_unlisted_name(entry)?;
        let present = if is_moving { STATE_MOVING } else { STATE_NORMAL };
        let change = Encoder::default().string(entry.id.as_str()).byte(STATE_REMOVING).byte(present);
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
            Err(cause) if cause.errno == Errno::UCLEAN && self.clear_unlisted_name(entry)? => {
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
        let call = || unsafe { ffi::rbd_trash_remove(self.raw(), c_id.as_ptr(), false) };
        self.change(call, format_args!("purge image {id}")).if_present().map(drop)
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

pub(in crate::ceph) fn decode_entry(id: &str, entry: &[u8]) -> Option<TrashEntry> {
    let (SOURCE_USER, named) = entry.get(6..)?.split_first().map(|(source, rest)| (*source, rest))? else {
        return None;
    };
    let [deleted_at, kept_until] = <[_; 2]>::from(decode_times(entry)?).map(|at| time(at.as_secs().cast_signed()));
    Some(TrashEntry {
        id: ImageId::new(id),
        name: ImageName::new(&decode_string(named)?).ok()?,
        deleted_at,
        kept_until,
    })
}

/// The struct's version and length, the source and the name come before the two times, which have 8 bytes each.
fn offset_of_times(entry: &[u8]) -> Option<usize> {
    const NAME_OFFSET: usize = 7;
    Some(NAME_OFFSET + 4 + decode_string(entry.get(NAME_OFFSET..)?)?.len())
}

/// When an entry was made, and until when it is kept.
fn decode_times(entry: &[u8]) -> Option<(Duration, Duration)> {
    let times = entry.get(offset_of_times(entry)?..)?;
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
