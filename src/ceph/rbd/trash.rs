//! Removes images, mostly by moving them to RBD's trash and purging them from there.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;

use super::header::{DIRECTORY, ImageId, ignore_missing_name, name_removal};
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
    /// The end of the deferment. RBD refuses to purge the image before this time.
    pub kept_until: SystemTime,
}

impl Pool {
    /// Moves an image to the trash, with a deferment of `keep`. This succeeds even if the image is in use.
    pub(in crate::ceph) fn move_to_trash(&self, name: &ImageName, keep: Duration) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and the name outlive the call.
        let call = || unsafe { ffi::rbd_trash_move(self.raw(), c_name.as_ptr(), keep.as_secs()) };
        self.change(call, format_args!("move image {name} to the trash"))
    }

    /// Does the steps of [`Self::move_to_trash`] without librbd, for an image that has no journal, mirroring or group.
    /// librbd would open the image only to check for those three. Each step names the image's ID, so a delayed step
    /// cannot affect a newer image of the same name.
    pub(in crate::ceph) fn move_bare_to_trash(&self, name: &ImageName, id: &ImageId, keep: Duration) -> CephResult<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let action = format!("move image {name} to the trash");
        let entry = append_trash_entry(Encoder::default().string(id.as_str()), name, now, keep);
        let add = WriteOp::new().call(c"rbd", c"trash_add", &entry);
        match add.apply(self, TRASH, &action) {
            Ok(()) => {}
            // An earlier move was interrupted after this step.
            Err(cause) if cause.errno == Errno::EXIST => {}
            Err(cause) => return Err(cause),
        }

        let listing = Encoder::default().string(name.as_str()).string(id.as_str());
        let unlist = WriteOp::new().call(c"rbd", c"dir_remove_image", &listing);
        let both = [(name_removal(id), &*format!("rbd_id.{name}")), (unlist, DIRECTORY)];
        let [unlinked, unlisted] = WriteOp::apply_both(self, both, &action)?;
        ignore_missing_name(unlinked)?;
        if let Err(cause) = unlisted
            && !matches!(cause.errno, Errno::NOENT | Errno::STALE)
        {
            return Err(cause);
        }

        if keep.is_zero() {
            // The purge follows at once, and accepts an entry that is still in the moving state.
            return Ok(());
        }
        self.finish_move(id)
    }

    /// Removes the `rbd_id` object that an interrupted move to the trash has left. Returns false, and removes nothing,
    /// if the RBD directory still lists the image.
    fn clear_unlisted_name(&self, entry: &TrashEntry) -> CephResult<bool> {
        if self.image_id(&entry.name)?.as_ref() == Some(&entry.id) {
            return Ok(false);
        }
        let link = self.read_start(&format!("rbd_id.{}", entry.name), "look for a stale name").if_present()?;
        if link.is_some() {
            self.remove_name_object(&entry.name, &entry.id, "finish a trash move")?;
        }
        Ok(true)
    }

    /// Does the last step of a move to the trash, which changes the entry's state from moving to normal.
    fn finish_move(&self, id: &ImageId) -> CephResult<()> {
        let change = Encoder::default().string(id.as_str()).byte(STATE_NORMAL).byte(STATE_MOVING);
        match WriteOp::new().call(c"rbd", c"trash_state_set", &change).apply(self, TRASH, "finish a trash move") {
            // The move has already been finished.
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::STALE) => Ok(()),
            finished => finished,
        }
    }

    pub(in crate::ceph) fn restore_from_trash(&self, id: &ImageId, name: &ImageName) -> CephResult<()> {
        // librbd refuses to restore an image whose move to the trash was interrupted.
        self.finish_move(id)?;
        let c_id = c_string(id.as_str())?;
        let c_name = c_string(name.as_str())?;
        // SAFETY: the context and both strings outlive the call.
        let call = || unsafe { ffi::rbd_trash_restore(self.raw(), c_id.as_ptr(), c_name.as_ptr()) };
        self.change(call, format_args!("restore image {name} from the trash"))
    }

    /// Removes an image without the trash. After ENOENT, the name may or may not have been freed.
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
        if self.cluster().trash_attributes_set.lock().contains(&attribute) {
            return Ok(());
        }
        WriteOp::new().create_with_omap().set_xattr(name, value)?.apply(self, TRASH, "create the trash")?;
        self.cluster().trash_attributes_set.lock().insert(attribute);
        Ok(())
    }

    /// Returns true if the trash has an entry for the image. The first step of a move to the trash adds that entry.
    pub fn has_trash_entry(&self, id: &ImageId) -> CephResult<bool> {
        let found = self.read_omap_keys(TRASH, &[&format!("id_{id}")], "read the trash").if_present()?;
        Ok(found.is_some_and(|entries| !entries.is_empty()))
    }

    /// Lists the trash, without the entries that rbd-mirror or a live migration has put there.
    pub fn trash(&self) -> CephResult<Vec<TrashEntry>> {
        let entries = self.read_omap_prefix(TRASH, "id_", "list the trash").if_present()?.unwrap_or_default();
        Ok(entries.iter().filter_map(|(id, value)| decode_entry(id, value)).collect())
    }

    /// Returns the image's trash entry, unless rbd-mirror or a live migration has put the image in the trash.
    pub fn trash_entry(&self, id: &ImageId) -> CephResult<Option<TrashEntry>> {
        let found = self.read_omap_keys(TRASH, &[&format!("id_{id}")], "read the trash").if_present()?;
        let Some(value) = found.unwrap_or_default().into_values().next() else { return Ok(None) };
        Ok(decode_entry(id.as_str(), &value))
    }

    /// Lets the entry be purged at once, by setting the end of its deferment to the time of its deletion. librbd has no
    /// call for this. It does nothing if the trash has no such entry.
    pub fn end_deferment(&self, id: &ImageId) -> CephResult<()> {
        let key = format!("id_{id}");
        let old = self.read_value(TRASH, &key)?;
        if decode_entry(id.as_str(), &old).is_none() {
            return Ok(());
        }
        let Some(deleted_at) = offset_of_times(&old) else { return Ok(()) };

        // The entry could be decoded, so it is long enough to hold both times.
        let mut new = old.clone();
        new.copy_within(deleted_at..deleted_at + 8, deleted_at + 8);
        self.swap_value(TRASH, &key, &old, Some(&new))
    }

    /// Removes the trash entry, which is the last step of a purge in librbd too.
    pub(in crate::ceph) fn end_purge(&self, id: &ImageId) -> CephResult<()> {
        let op = WriteOp::new().call(c"rbd", c"trash_remove", &Encoder::default().string(id.as_str()));
        op.apply(self, TRASH, format_args!("purge image {id}")).if_present()?;
        Ok(())
    }

    /// Marks the trash entry as being removed, which is the first step of a purge in librbd too. From then on, librbd
    /// refuses to restore the image. Returns false if the deferment has not ended, or if the trash no longer has the
    /// entry that was listed.
    pub(in crate::ceph) fn begin_purge(&self, entry: &TrashEntry) -> CephResult<bool> {
        let key = format!("id_{}", entry.id);
        let action = format!("begin to purge image {}", entry.id);
        let Some(value) = self.read_omap_keys(TRASH, &[&key], &action)?.remove(&key) else { return Ok(false) };
        if !is_due(&value, entry.deleted_at, SystemTime::now()) {
            return Ok(false);
        }

        let is_moving = value.last() == Some(&STATE_MOVING) && self.clear_unlisted_name(entry)?;
        let expected_state = if is_moving { STATE_MOVING } else { STATE_NORMAL };
        let change = Encoder::default().string(entry.id.as_str()).byte(STATE_REMOVING).byte(expected_state);
        let op = WriteOp::new().assert_omap(&key, &value)?.call(c"rbd", c"trash_state_set", &change);
        match op.apply(self, TRASH, action) {
            Ok(()) => Ok(true),
            Err(cause) if matches!(cause.errno, Errno::CANCELED | Errno::NOENT | Errno::STALE) => Ok(false),
            Err(cause) => Err(cause),
        }
    }

    /// Removes a trashed image and frees its space. librbd refuses while the image has watchers, snapshots or a
    /// deferment.
    pub fn purge(&self, entry: &TrashEntry) -> CephResult<()> {
        let Err(cause) = self.remove_from_trash(&entry.id) else { return Ok(()) };

        // EUCLEAN means that the move to the trash was interrupted. librbd can finish a move only by the image's name,
        // and that name may belong to a newer image by now.
        if cause.errno == Errno::UCLEAN && self.clear_unlisted_name(entry)? {
            self.finish_move(&entry.id)?;
            return self.remove_from_trash(&entry.id);
        }
        Err(cause)
    }

    /// Purges the image through librbd. This also succeeds if the entry is already gone.
    fn remove_from_trash(&self, id: &ImageId) -> CephResult<()> {
        let c_id = c_string(id.as_str())?;
        // SAFETY: the context and the ID outlive the call.
        let call = || unsafe { ffi::rbd_trash_remove(self.raw(), c_id.as_ptr(), false) };
        self.change(call, format_args!("purge image {id}")).if_present()?;
        Ok(())
    }
}

/// Appends a new trash entry in the moving state to the input of `trash_add`.
fn append_trash_entry(request: Encoder, name: &ImageName, now: Duration, keep: Duration) -> Encoder {
    let mut fields = Encoder::default().byte(SOURCE_USER).string(name.as_str());
    for time in [now, now + keep] {
        let seconds = u32::try_from(time.as_secs()).unwrap_or(u32::MAX);
        fields = fields.u32(seconds).u32(time.subsec_nanos());
    }
    request.with_struct(2, fields.byte(STATE_MOVING))
}

/// Returns true if the encoded entry has the deletion time that was listed, and its deferment has ended.
fn is_due(entry: &[u8], listed_as_deleted_at: SystemTime, now: SystemTime) -> bool {
    let Some((deleted_at, kept_until)) = decode_times(entry) else { return false };
    let is_listed_entry = time(deleted_at.as_secs().cast_signed()) == listed_as_deleted_at;
    is_listed_entry && SystemTime::UNIX_EPOCH + kept_until <= now
}

/// Decodes a trash entry. Returns `None` if the entry is damaged, or if its source is not a user.
pub(in crate::ceph) fn decode_entry(id: &str, entry: &[u8]) -> Option<TrashEntry> {
    let (source, after_source) = entry.get(6..)?.split_first()?;
    if *source != SOURCE_USER {
        return None;
    }
    let (deleted_at, kept_until) = decode_times(entry)?;
    Some(TrashEntry {
        id: ImageId::new(id),
        name: ImageName::new(&decode_string(after_source)?).ok()?,
        deleted_at: time(deleted_at.as_secs().cast_signed()),
        kept_until: time(kept_until.as_secs().cast_signed()),
    })
}

/// The struct's version and length, the source and the name come before the two times, which have 8 bytes each.
fn offset_of_times(entry: &[u8]) -> Option<usize> {
    const NAME_OFFSET: usize = 7;
    Some(NAME_OFFSET + 4 + decode_string(entry.get(NAME_OFFSET..)?)?.len())
}

/// Returns the entry's deletion time and the end of its deferment, both counted from 1970.
fn decode_times(entry: &[u8]) -> Option<(Duration, Duration)> {
    let times = entry.get(offset_of_times(entry)?..)?;
    let deleted_at = decode_time(times)?;
    let kept_until = decode_time(times.get(8..)?)?;
    Some((deleted_at, kept_until))
}

/// Decodes a time that has four bytes of seconds and then four bytes of nanoseconds.
fn decode_time(bytes: &[u8]) -> Option<Duration> {
    let both = decode_u64(bytes)?;
    let seconds = both & u64::from(u32::MAX);
    let nanoseconds = both >> 32;
    Some(Duration::from_secs(seconds) + Duration::from_nanos(nanoseconds))
}

fn time(seconds: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(u32::try_from(seconds).unwrap_or(u32::MAX).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trash_entry_is_due_only_if_it_is_the_listed_entry_and_its_deferment_has_ended() {
        let name = ImageName::new("v").unwrap();
        let entry =
            append_trash_entry(Encoder::default(), &name, Duration::from_millis(100_500), Duration::from_secs(60));
        assert!(is_due(entry.as_bytes(), time(100), time(161)));
        assert!(!is_due(entry.as_bytes(), time(100), time(160)));
        assert!(!is_due(entry.as_bytes(), time(99), time(161)));
        assert!(!is_due(&entry.as_bytes()[..20], time(100), time(161)));
    }
}
