//! Reads and changes an image's directory entry and header without opening the image. Opening an image costs three
//! times as much as creating one. The keys are those of RBD's on-disk format 2.

use std::collections::BTreeMap;
use std::fmt;

use rustix::io::Errno;

use super::chain::decode_parent;
use super::layout::{Features, Striping};
use crate::ceph::error::{Absent, CephError, CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{Encoder, decode_string, decode_u64};
use crate::ceph::rados::object::WriteOp;
use crate::ceph::rados::omap::{Omap, OmapRead};
use crate::id::{ImageName, PoolNumber};

pub(in crate::ceph) const DIRECTORY: &str = "rbd_directory";
const NAME_PREFIX: &str = "name_";
const METADATA_PREFIX: &str = "metadata_";

/// RBD's internal ID of an image. Unlike a name, an ID is never reused.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ImageId(pub(in crate::ceph) String);

impl ImageId {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(in crate::ceph) fn header_object(&self) -> String {
        format!("rbd_header.{self}")
    }
}

impl fmt::Display for ImageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The parts of an image's header object that the driver uses.
#[derive(Clone, Debug)]
pub struct ImageHeader {
    pub size: u64,
    pub object_size: u64,
    /// The prefix of the names of the image's data objects.
    pub object_prefix: Option<String>,
    pub features: Features,
    /// `None` if the image has the default striping, which fills one object after another.
    pub striping: Option<Striping>,
    /// The pool of the parent, or `None` if the image is not a clone.
    pub parent_pool: Option<PoolNumber>,
    /// True if RBD has marked the object map as invalid.
    pub bad_object_map: bool,
    /// True if the image has the fast-diff feature, and RBD has marked neither the object map nor fast-diff as invalid.
    pub has_fast_diff: bool,
    pub in_group: bool,
    pub data_pool: Option<PoolNumber>,
    /// The requested metadata keys that the image has, with their values.
    pub metadata: BTreeMap<String, Vec<u8>>,
}

impl ImageHeader {
    fn decode(omap: &Omap) -> Option<Self> {
        let number = |key| decode_u64(omap.get(key)?);
        let features = Features(number("features")?);
        let flags = number("flags").unwrap_or(0);
        let order = *omap.get("order")?.first()?;
        let striping = match (number("stripe_unit"), number("stripe_count")) {
            (Some(unit), Some(count)) if unit > 0 && count > 0 => Some(Striping { unit, count }),
            _ => None,
        };

        let mut metadata = BTreeMap::new();
        for (key, value) in omap {
            if let Some(key) = key.strip_prefix(METADATA_PREFIX) {
                metadata.insert(key.to_owned(), value.clone());
            }
        }
        Some(Self {
            size: number("size")?,
            object_size: 1_u64.checked_shl(order.into())?,
            object_prefix: omap.get("object_prefix").and_then(|value| decode_string(value)),
            features,
            striping,
            has_fast_diff: features.contains(Features::FAST_DIFF) && flags == 0,
            parent_pool: match omap.get("parent") {
                Some(link) => Some(decode_parent(link)?.0),
                None => None,
            },
            bad_object_map: flags & 1 == 1,
            in_group: omap.contains_key("rbd_group_ref"),
            data_pool: number("data_pool_id").and_then(|pool| u32::try_from(pool).ok()).map(PoolNumber),
            metadata,
        })
    }
}

/// New values for metadata keys of an image. The value `None` removes the key.
pub type MetadataChanges = BTreeMap<String, Option<Vec<u8>>>;

/// Encodes the keys that get a value as the input of `metadata_set`. Removals are left out.
pub(in crate::ceph) fn encode_metadata(changes: &MetadataChanges) -> Encoder {
    let count = changes.values().flatten().count();
    let mut encoder = Encoder::default().length(count);
    for (key, value) in changes {
        if let Some(value) = value {
            encoder = encoder.string(key).string(value);
        }
    }
    encoder
}

/// Returns the error for data from Ceph that cannot be decoded.
pub(in crate::ceph) fn damaged(what: impl fmt::Display) -> CephError {
    CephError::new(Errno::BADMSG, format_args!("decode {what}"))
}

/// Waits for the read of an image's header, and decodes the header.
fn await_header(id: &ImageId, read: OmapRead) -> CephResult<Option<ImageHeader>> {
    let Some(omap) = read.finish(format_args!("read the header of image {id}")).if_present()? else { return Ok(None) };
    let header = ImageHeader::decode(&omap).ok_or_else(|| damaged(id.header_object()))?;
    Ok(Some(header))
}

impl Pool {
    /// Looks up an image's ID in the RBD directory. The directory is correct even after an interrupted rename or move
    /// to the trash.
    pub fn image_id(&self, name: &ImageName) -> CephResult<Option<ImageId>> {
        let key = format!("{NAME_PREFIX}{name}");
        let found = self.read_omap_keys(DIRECTORY, &[&key], format_args!("look up image {name}")).if_present()?;
        let Some(value) = found.unwrap_or_default().remove(&key) else { return Ok(None) };
        let id = decode_string(&value).ok_or_else(|| damaged(&key))?;
        Ok(Some(ImageId(id)))
    }

    /// Looks up several names in one atomic read of the RBD directory, and returns the images that exist.
    pub fn images_named(&self, names: &[ImageName]) -> CephResult<Vec<(ImageName, ImageId)>> {
        let keys: Vec<String> = names.iter().map(|name| format!("{NAME_PREFIX}{name}")).collect();
        let wanted: Vec<&str> = keys.iter().map(String::as_str).collect();
        let found = self.read_omap_keys(DIRECTORY, &wanted, "look up images").if_present()?.unwrap_or_default();

        let mut images = Vec::new();
        for (name, key) in names.iter().zip(&keys) {
            if let Some(value) = found.get(key) {
                let id = decode_string(value).ok_or_else(|| damaged(key))?;
                images.push((name.clone(), ImageId(id)));
            }
        }
        Ok(images)
    }

    pub fn image_name(&self, id: &ImageId) -> CephResult<Option<String>> {
        let entry = self.read_omap_keys(DIRECTORY, &[&format!("id_{id}")], format_args!("look up image {id}"))?;
        Ok(entry.values().next().and_then(|value| decode_string(value)))
    }

    /// Returns the next page of images whose names sort after `after`. Only an empty page marks the end of the list.
    pub fn images_after(&self, after: &str) -> CephResult<Vec<(String, ImageId)>> {
        let after = format!("{NAME_PREFIX}{after}");
        let page = self.read_omap_page(DIRECTORY, NAME_PREFIX, &after, 1024, "list the images").if_present()?;

        let mut images = Vec::new();
        for (key, value) in page.unwrap_or_default() {
            let name = key.strip_prefix(NAME_PREFIX).ok_or_else(|| damaged(&key))?;
            let id = decode_string(&value).ok_or_else(|| damaged(&key))?;
            images.push((name.to_owned(), ImageId(id)));
        }
        Ok(images)
    }

    /// Iterates over all images in the order of their names, and reads one page at a time. An image is skipped if its
    /// name is not a valid [`ImageName`], because no request could name that image. The iteration ends after an error.
    pub fn images(&self) -> impl Iterator<Item = CephResult<(ImageName, ImageId)>> {
        let mut after = Some(String::new());
        let pages = std::iter::from_fn(move || {
            let page = match self.images_after(&after.take()?) {
                Ok(page) => page,
                Err(cause) => return Some(vec![Err(cause)]),
            };
            after = page.last().map(|(name, _)| name.clone());

            let mut images = Vec::new();
            for (name, id) in page {
                if let Ok(name) = ImageName::new(&name) {
                    images.push(Ok((name, id)));
                }
            }
            Some(images)
        });
        pages.flatten()
    }

    /// Returns true if the RADOS namespace exists. `rbd namespace create` gives each namespace an RBD directory.
    pub fn namespace_exists(&self) -> CephResult<bool> {
        Ok(self.namespace().is_default()
            || self.read_start(DIRECTORY, "look for the namespace").if_present()?.is_some())
    }

    /// Returns true if an image of the old format 1 has this name. The lookups above do not find such an image.
    pub fn has_format_1_image(&self, name: &ImageName) -> CephResult<bool> {
        Ok(self.read_start(&format!("{name}.rbd"), format_args!("look up image {name}")).if_present()?.is_some())
    }

    /// Reads an image's header and the given metadata keys. Returns `None` if the image has no header, as happens when
    /// its creation or removal was interrupted.
    pub fn header(&self, id: &ImageId, metadata_keys: &[&str]) -> CephResult<Option<ImageHeader>> {
        self.headers([id], metadata_keys).pop().unwrap_or(Ok(None))
    }

    /// Reads the headers of several images. All reads are sent before the first answer is awaited.
    pub fn headers<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a ImageId>,
        metadata_keys: &[&str],
    ) -> Vec<CephResult<Option<ImageHeader>>> {
        let prefixed: Vec<String> = metadata_keys.iter().map(|key| format!("{METADATA_PREFIX}{key}")).collect();
        let keys: Vec<&str> = prefixed
            .iter()
            .map(String::as_str)
            .chain(["size", "order", "object_prefix", "features", "parent", "flags", "data_pool_id", "rbd_group_ref"])
            .chain(["stripe_unit", "stripe_count"])
            .collect();
        let reads: Vec<_> =
            ids.into_iter().map(|id| (id, OmapRead::of_keys(self, &id.header_object(), &keys))).collect();
        reads.into_iter().map(|(id, read)| await_header(id, read?)).collect()
    }

    /// Returns true if the image has any snapshot, including group, mirror and trashed snapshots.
    pub fn has_snapshots(&self, id: &ImageId) -> CephResult<bool> {
        let first =
            self.read_omap_page(&id.header_object(), "snapshot_", "", 1, format_args!("read the header of image {id}"));
        Ok(first.if_present()?.is_some_and(|keys| !keys.is_empty()))
    }

    /// Returns the image's metadata whose keys start with `prefix`, with the prefix removed. The result is empty if the
    /// image is gone.
    pub fn metadata_under(&self, id: &ImageId, prefix: &str) -> CephResult<BTreeMap<String, Vec<u8>>> {
        let prefix = format!("{METADATA_PREFIX}{prefix}");
        let action = format!("read metadata of image {id}");
        Ok(self.read_omap_prefix(&id.header_object(), &prefix, action).if_present()?.unwrap_or_default())
    }

    /// Applies `changes` atomically if the metadata key in `guard` still has the value in `guard`. An empty value
    /// stands for a missing key. Fails with ECANCELED if the value differs, and with ENOENT if the image is gone.
    pub fn swap_metadata(&self, id: &ImageId, guard: (&str, &[u8]), changes: &MetadataChanges) -> CephResult<()> {
        let mut removed = Vec::new();
        for (key, value) in changes {
            if value.is_none() {
                removed.push(format!("{METADATA_PREFIX}{key}"));
            }
        }

        let (guard_key, expected) = guard;
        let op = WriteOp::new().assert_exists().assert_omap(&format!("{METADATA_PREFIX}{guard_key}"), expected)?;
        let op = op.remove_omap(&removed)?.call(c"rbd", c"metadata_set", &encode_metadata(changes));
        op.apply(self, &id.header_object(), format_args!("write metadata of image {id}"))
    }

    /// Makes the image's watchers read its header again, including the settings in its metadata.
    pub fn notify_header_change(&self, id: &ImageId) -> CephResult<()> {
        self.notify(&id.header_object(), &[], format_args!("notify the users of image {id}")).0
    }

    pub(in crate::ceph) fn rename_image(&self, old: &ImageName, new: &ImageName) -> CephResult<()> {
        let c_old = c_string(old.as_str())?;
        let c_new = c_string(new.as_str())?;
        // SAFETY: the context and both names outlive the call.
        let call = || unsafe { ffi::rbd_rename(self.raw(), c_old.as_ptr(), c_new.as_ptr()) };
        self.change(call, format_args!("rename image {old}"))
    }

    /// Removes the `rbd_id` object of this name if the image that the object points to does not have the name. An
    /// interrupted rename leaves such an object. Returns true if the object was stale.
    pub(in crate::ceph) fn clear_stale_name(&self, name: &ImageName) -> CephResult<bool> {
        let action = format!("clear the stale name {name}");
        let Some(content) = self.read_start(&format!("rbd_id.{name}"), &action).if_present()? else { return Ok(false) };
        let Some(id) = decode_string(&content) else { return Ok(false) };
        let id = ImageId(id);
        if self.image_name(&id)?.as_deref() == Some(name.as_str()) {
            return Ok(false);
        }

        self.remove_name_object(name, &id, &action)?;
        Ok(true)
    }

    /// Removes the `rbd_id` object of this name, unless the object points to another image than `id`.
    pub(in crate::ceph) fn remove_name_object(&self, name: &ImageName, id: &ImageId, action: &str) -> CephResult<()> {
        ignore_missing_name(name_removal(id).apply(self, &format!("rbd_id.{name}"), action))
    }
}

/// Builds an operation that removes an `rbd_id` object only if the object points to this image.
pub(in crate::ceph) fn name_removal(id: &ImageId) -> WriteOp {
    WriteOp::new().assert_exists().assert_start(Encoder::default().string(id.as_str()).as_bytes()).remove_object()
}

/// Treats a [`name_removal`] as successful if the object was already gone or points to another image.
pub(in crate::ceph) fn ignore_missing_name(removed: CephResult<()>) -> CephResult<()> {
    match removed {
        Err(cause) if cause.errno == Errno::NOENT || cause.errno == WriteOp::MISMATCH => Ok(()),
        removed => removed,
    }
}
