//! Reads and changes an image's directory entry and header without opening it, which would cost
//! three times as much as creating it. These keys are RBD's on-disk format 2.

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

/// RBD's own ID of an image. Unlike a name, it is never used again.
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

#[derive(Clone, Debug)]
pub struct Header {
    pub size: u64,
    pub object_size: u64,
    /// How the names of its data objects begin.
    pub object_prefix: Option<String>,
    pub features: Features,
    /// `None` unless it differs from one object after another.
    pub striping: Option<Striping>,
    /// `None` unless it is a clone.
    pub parent_pool: Option<PoolNumber>,
    /// RBD has found that the object map is wrong.
    pub bad_object_map: bool,
    /// Its object maps tell what has changed, and RBD has found no fault in them.
    pub has_fast_diff: bool,
    pub in_group: bool,
    pub data_pool: Option<PoolNumber>,
    /// The keys that were asked for and are set.
    pub metadata: BTreeMap<String, Vec<u8>>,
}

impl Header {
    fn decode(omap: &Omap) -> Option<Self> {
        let number = |key| decode_u64(omap.get(key)?);
        let metadata =
            omap.iter().filter_map(|(key, value)| Some((key.strip_prefix(METADATA_PREFIX)?.to_owned(), value.clone())));
        let features = Features(number("features")?);
        Some(Self {
            size: number("size")?,
            object_size: 1_u64.checked_shl((*omap.get("order")?.first()?).into())?,
            object_prefix: omap.get("object_prefix").and_then(|value| decode_string(value)),
            features,
            striping: number("stripe_unit")
                .zip(number("stripe_count"))
                .filter(|(unit, count)| *unit > 0 && *count > 0)
                .map(|(unit, count)| Striping { unit, count }),
            has_fast_diff: features.contains(Features::FAST_DIFF) && number("flags").unwrap_or(0) == 0,
            parent_pool: match omap.get("parent") {
                Some(link) => Some(decode_parent(link)?.0),
                None => None,
            },
            bad_object_map: number("flags").is_some_and(|flags| flags & 1 == 1),
            in_group: omap.contains_key("rbd_group_ref"),
            data_pool: number("data_pool_id").and_then(|pool| u32::try_from(pool).ok()).map(PoolNumber),
            metadata: metadata.collect(),
        })
    }
}

/// `None` removes a key.
pub type MetadataChanges = BTreeMap<String, Option<Vec<u8>>>;

/// The keys that are set, for `metadata_set`.
pub(in crate::ceph) fn encode_metadata(changes: &MetadataChanges) -> Encoder {
    let pairs = changes.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
    pairs
        .clone()
        .fold(Encoder::default().length(pairs.count()), |encoder, (key, value)| encoder.string(key).string(value))
}

pub(in crate::ceph) fn damaged(what: impl fmt::Display) -> CephError {
    CephError::new(Errno::BADMSG, format_args!("decode {what}"))
}

impl Pool {
    /// Asks the directory, which a half-done rename or trash move leaves right.
    pub fn image_id(&self, name: &ImageName) -> CephResult<Option<ImageId>> {
        let key = format!("{NAME_PREFIX}{name}");
        let found = self.read_omap_keys(DIRECTORY, &[&key], format_args!("look up image {name}")).if_present()?;
        let decode = |value: &Vec<u8>| decode_string(value).map(ImageId).ok_or_else(|| damaged(&key));
        found.unwrap_or_default().get(&key).map(decode).transpose()
    }

    /// Those of `names` that the directory has, all at one instant.
    pub fn images_named(&self, names: &[ImageName]) -> CephResult<Vec<(ImageName, ImageId)>> {
        let keys: Vec<String> = names.iter().map(|name| format!("{NAME_PREFIX}{name}")).collect();
        let wanted: Vec<&str> = keys.iter().map(String::as_str).collect();
        let found = self.read_omap_keys(DIRECTORY, &wanted, "look up images").if_present()?.unwrap_or_default();
        let decode = |(name, key): (&ImageName, &String)| {
            let id = decode_string(found.get(key)?).ok_or_else(|| damaged(key));
            Some(id.map(|id| (name.clone(), ImageId(id))))
        };
        names.iter().zip(&keys).filter_map(decode).collect()
    }

    pub fn image_name(&self, id: &ImageId) -> CephResult<Option<String>> {
        let entry = self.read_omap_keys(DIRECTORY, &[&format!("id_{id}")], format_args!("look up image {id}"))?;
        Ok(entry.values().next().and_then(|value| decode_string(value)))
    }

    /// The next images by name. Only an empty page ends the list.
    pub fn images_after(&self, after: &str) -> CephResult<Vec<(String, ImageId)>> {
        let after = format!("{NAME_PREFIX}{after}");
        let page = self.read_omap_page(DIRECTORY, NAME_PREFIX, &after, 1024, "list the images").if_present()?;
        let decode = |(key, value): (String, Vec<u8>)| match (key.strip_prefix(NAME_PREFIX), decode_string(&value)) {
            (Some(name), Some(id)) => Ok((name.to_owned(), ImageId(id))),
            _ => Err(damaged(&key)),
        };
        page.into_iter().flatten().map(decode).collect()
    }

    /// All images by name, a page at a time. A name that no request could carry is left out.
    pub fn images(&self) -> impl Iterator<Item = CephResult<(ImageName, ImageId)>> {
        let mut after = Some(String::new());
        let pages = std::iter::from_fn(move || {
            let page = self.images_after(&after.take()?);
            after = page.as_ref().ok().and_then(|page| page.last()).map(|(name, _)| name.clone());
            Some(page)
        });
        pages.flat_map(|page| match page {
            Ok(page) => page.into_iter().filter_map(|(name, id)| Some(Ok((ImageName::new(&name).ok()?, id)))).collect(),
            Err(cause) => vec![Err(cause)],
        })
    }

    /// One that has been made has a directory.
    pub fn namespace_exists(&self) -> CephResult<bool> {
        Ok(self.namespace().is_default()
            || self.read_start(DIRECTORY, "look for the namespace").if_present()?.is_some())
    }

    /// Such an image is not in the directory.
    pub fn has_format_1_image(&self, name: &ImageName) -> CephResult<bool> {
        Ok(self.read_start(&format!("{name}.rbd"), format_args!("look up image {name}")).if_present()?.is_some())
    }

    /// `None` if the image has no header: its creation or removal was cut short.
    pub fn header(&self, id: &ImageId, metadata_keys: &[&str]) -> CephResult<Option<Header>> {
        self.headers([id], metadata_keys).pop().unwrap_or(Ok(None))
    }

    /// Sends all reads before it waits for the first.
    pub fn headers<'a>(
        &self,
        ids: impl IntoIterator<Item = &'a ImageId>,
        metadata_keys: &[&str],
    ) -> Vec<CephResult<Option<Header>>> {
        let prefixed: Vec<String> = metadata_keys.iter().map(|key| format!("{METADATA_PREFIX}{key}")).collect();
        let keys: Vec<&str> = prefixed
            .iter()
            .map(String::as_str)
            .chain(["size", "order", "object_prefix", "features", "parent", "flags", "data_pool_id", "rbd_group_ref"])
            .chain(["stripe_unit", "stripe_count"])
            .collect();
        let reads: Vec<_> =
            ids.into_iter().map(|id| (id, OmapRead::of_keys(self, &id.header_object(), &keys))).collect();
        let finish = |(id, read): (&ImageId, CephResult<OmapRead>)| {
            let omap = read?.finish(format_args!("read the header of image {id}")).if_present()?;
            omap.map(|omap| Header::decode(&omap).ok_or_else(|| damaged(id.header_object()))).transpose()
        };
        reads.into_iter().map(finish).collect()
    }

    /// Hidden ones count too.
    pub fn has_snapshots(&self, id: &ImageId) -> CephResult<bool> {
        let first =
            self.read_omap_page(&id.header_object(), "snapshot_", "", 1, format_args!("read the header of image {id}"));
        Ok(first.if_present()?.is_some_and(|keys| !keys.is_empty()))
    }

    /// The metadata whose keys start with `prefix`, without it. Empty if the image is gone.
    pub fn metadata_under(&self, id: &ImageId, prefix: &str) -> CephResult<BTreeMap<String, Vec<u8>>> {
        let (prefix, action) = (format!("{METADATA_PREFIX}{prefix}"), format!("read metadata of image {id}"));
        Ok(self.read_omap_prefix(&id.header_object(), &prefix, action).if_present()?.unwrap_or_default())
    }

    /// Applies `changes` if `guard` still has the given value, empty for unset. Fails with
    /// ECANCELED if it has not, and with ENOENT if the image is gone.
    pub fn swap_metadata(&self, id: &ImageId, guard: (&str, &[u8]), changes: &MetadataChanges) -> CephResult<()> {
        let removed = changes.iter().filter(|(_, value)| value.is_none());
        let removed: Vec<String> = removed.map(|(key, _)| format!("{METADATA_PREFIX}{key}")).collect();

        let op = WriteOp::new().assert_exists().assert_omap(&format!("{METADATA_PREFIX}{}", guard.0), guard.1)?;
        let op = op.remove_omap(&removed)?.call(c"rbd", c"metadata_set", &encode_metadata(changes));
        op.apply(self, &id.header_object(), format_args!("write metadata of image {id}"))
    }

    /// Makes the image's users read its header again, and with it the settings in its metadata.
    pub fn announce_change(&self, id: &ImageId) -> CephResult<()> {
        self.notify(&id.header_object(), &[], format_args!("notify the users of image {id}")).0
    }

    pub(in crate::ceph) fn rename_image(&self, old: &ImageName, new: &ImageName) -> CephResult<()> {
        let (c_old, c_new) = (c_string(old.as_str())?, c_string(new.as_str())?);
        // SAFETY: the context and both names outlive the call.
        let call = || unsafe { ffi::rbd_rename(self.raw(), c_old.as_ptr(), c_new.as_ptr()) };
        self.change(call, format_args!("rename image {old}"))
    }

    /// Removes the object that a half-done rename leaves under a name that the image does not
    /// have. Says whether there was one.
    pub(in crate::ceph) fn clear_stale_name(&self, name: &ImageName) -> CephResult<bool> {
        let (object, action) = (format!("rbd_id.{name}"), format!("clear the stale name {name}"));
        let Some(id) = self.read_start(&object, &action).if_present()?.as_deref().and_then(decode_string) else {
            return Ok(false);
        };
        let id = ImageId(id);
        if self.image_name(&id)?.as_deref() == Some(name.as_str()) {
            return Ok(false);
        }
        self.remove_name_object(name, &id, &action).map(|()| true)
    }

    /// Leaves one that leads to another image.
    pub(in crate::ceph) fn remove_name_object(&self, name: &ImageName, id: &ImageId, action: &str) -> CephResult<()> {
        unless_gone(name_removal(id).apply(self, &format!("rbd_id.{name}"), action))
    }
}

pub(in crate::ceph) fn name_removal(id: &ImageId) -> WriteOp {
    WriteOp::new().assert_exists().assert_start(Encoder::default().string(id.as_str()).as_bytes()).remove_object()
}

/// For the outcome of a [`name_removal`].
pub(in crate::ceph) fn unless_gone(removed: CephResult<()>) -> CephResult<()> {
    match removed {
        Err(cause) if cause.errno == Errno::NOENT || cause.errno == WriteOp::MISMATCH => Ok(()),
        removed => removed,
    }
}
