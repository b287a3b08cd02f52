//! Clones, their parents, and flattening.

use std::ffi::{c_int, c_void};

use rustix::io::Errno;

use super::header::{ImageId, damaged};
use super::image::Image;
use super::layout::{Features, ImageOptions, Layout};
use super::snapshot::{RbdSnapshot, SnapshotKind};
use crate::ceph::error::{Absent, CephError, CephResult, c_string, owned_string};
use crate::ceph::ffi::{self, with_growing_buffer};
use crate::ceph::pool::Pool;
use crate::ceph::rados::encoding::{Encoder, decode_string, decode_u64};
use crate::ceph::rados::object::WriteOp;
use crate::id::{ImageName, Namespace, PoolNumber};

/// How the object class encodes the namespace of a snapshot that has been removed.
const TRASH_NAMESPACE: u32 = 2;

/// The parent or a clone of an image. The related image may be in the trash.
#[derive(Clone)]
pub struct RelatedImage {
    pub pool: Pool,
    pub id: ImageId,
    pub name: ImageName,
}

impl RbdSnapshot {
    /// Returns true if librbd can clone this snapshot. Before Ceph 19, librbd can clone only user snapshots.
    pub fn can_be_cloned(&self) -> bool {
        self.kind == SnapshotKind::User || ffi::clone_by_id_function().is_some()
    }
}

impl Pool {
    /// Clones a snapshot of `parent`. The clone always gets deep-flatten, because that feature cannot be added later.
    pub(in crate::ceph) fn clone_image(
        &self,
        name: &ImageName,
        parent: (&Pool, &ImageName),
        snapshot: &RbdSnapshot,
        layout: &Layout,
    ) -> CephResult<()> {
        let options = ImageOptions::new(self, layout)?;
        options.set(self, ffi::RBD_IMAGE_OPTION_CLONE_FORMAT, 2)?;
        options.set(self, ffi::RBD_IMAGE_OPTION_FEATURES_SET, Features::LAYERING.with(Features::DEEP_FLATTEN).0)?;

        let (parent_pool, parent_name) = parent;
        let c_name = c_string(name.as_str())?;
        let c_parent = c_string(parent_name.as_str())?;
        let c_snapshot = c_string(&snapshot.name)?;
        let from = parent_pool.raw();
        let to = self.raw();
        // SAFETY: both contexts, the options and the names outlive the call.
        let call = || unsafe {
            match ffi::clone_by_id_function() {
                Some(by_id) => by_id(from, c_parent.as_ptr(), snapshot.number, to, c_name.as_ptr(), options.0),
                None => ffi::rbd_clone3(from, c_parent.as_ptr(), c_snapshot.as_ptr(), to, c_name.as_ptr(), options.0),
            }
        };
        self.change(call, format_args!("clone {parent_name} to image {name}"))
    }

    /// Returns the pool and the ID of the image's parent, and the number of the cloned snapshot. Neither image is
    /// opened.
    pub fn parent_snapshot(&self, id: &ImageId) -> CephResult<Option<(Self, ImageId, u64)>> {
        let Some(link) = self.raw_parent_link(id)? else { return Ok(None) };
        self.follow_parent_link(id, &link)
    }

    fn raw_parent_link(&self, id: &ImageId) -> CephResult<Option<Vec<u8>>> {
        let header = self.read_omap_keys(&id.header_object(), &["parent"], format!("read the parent of image {id}"));
        let Some(mut keys) = header.if_present()? else { return Ok(None) };
        Ok(keys.remove("parent"))
    }

    fn follow_parent_link(&self, id: &ImageId, link: &[u8]) -> CephResult<Option<(Self, ImageId, u64)>> {
        let (number, namespace, parent, snapshot) = decode_parent(link).ok_or_else(|| damaged(id.header_object()))?;
        Ok(Self::by_number(self.cluster(), number, &namespace)?.map(|pool| (pool, parent, snapshot)))
    }

    /// Returns true if the image has this snapshot, even if RBD keeps the snapshot only for its clones. The image is
    /// not opened.
    pub fn has_snapshot(&self, id: &ImageId, number: u64) -> CephResult<bool> {
        let key = format!("snapshot_{number:016x}");
        let action = format!("look for a snapshot of image {id}");
        let found = self.read_omap_keys(&id.header_object(), &[&key], action).if_present()?;
        Ok(found.is_some_and(|keys| !keys.is_empty()))
    }

    /// Whether Ceph still keeps the snapshot's data. librbd removes a snapshot in three steps: it moves the snapshot to
    /// the trash namespace, frees its data unless it has clones, and only then takes it out of the header.
    pub fn is_snapshot_intact(&self, id: &ImageId, number: u64) -> CephResult<bool> {
        let answer = self.call_rbd_class(&id.header_object(), c"snapshot_get", &Encoder::default().u64(number));
        let Some(info) = answer.if_present()? else { return Ok(false) };
        let (namespace, clones) = decode_namespace_and_clones(&info).ok_or_else(|| damaged(id.header_object()))?;
        Ok(namespace != TRASH_NAMESPACE || clones > 0)
    }

    /// Removes the image's link to a parent snapshot that no longer exists. librbd cannot open an image with such a
    /// link. A flatten leaves such a link if it is killed between its last two steps.
    pub fn drop_dangling_parent(&self, id: &ImageId) -> CephResult<()> {
        let action = format!("check the parent of image {id}");
        let Some(link) = self.raw_parent_link(id)? else { return Ok(()) };
        let Some((pool, parent, snapshot)) = self.follow_parent_link(id, &link)? else { return Ok(()) };
        if pool.has_snapshot(&parent, snapshot)? {
            return Ok(());
        }
        let op = WriteOp::new().assert_omap("parent", &link)?.call(c"rbd", c"parent_detach", &Encoder::default());
        op.apply(self, &id.header_object(), &action)
    }
}

/// Decodes the namespace type and the number of clones from the object class's `SnapshotInfo`.
fn decode_namespace_and_clones(info: &[u8]) -> Option<(u32, u32)> {
    let u32_at = |offset: usize| Some(u32::from_le_bytes(*info.get(offset..)?.first_chunk()?));
    // A struct starts with two version bytes and its length. The namespace is a struct too, and follows the ID.
    let namespace_at = 6 + 8;
    let name_at = namespace_at + 6 + u32_at(namespace_at + 2)? as usize;
    let size_at = name_at + 4 + u32_at(name_at)? as usize;
    // The size and the timestamp have eight bytes each.
    Some((u32_at(namespace_at + 6)?, u32_at(size_at + 16)?))
}

/// Decodes the `parent` key of a header into the parent's pool, namespace and ID, and the number of its snapshot.
pub(in crate::ceph) fn decode_parent(link: &[u8]) -> Option<(PoolNumber, Namespace, ImageId, u64)> {
    let version = *link.first()?;
    let fields = link.get(6..)?;
    let pool = PoolNumber(u32::try_from(decode_u64(fields)?).ok()?);
    let mut rest = fields.get(8..)?;

    let mut namespace = String::new();
    if version >= 2 {
        namespace = decode_string(rest)?;
        rest = rest.get(4 + namespace.len()..)?;
    }
    let id = decode_string(rest)?;
    rest = rest.get(4 + id.len()..)?;
    let snapshot = decode_u64(rest)?;
    Some((pool, Namespace::new(&namespace).ok()?, ImageId(id), snapshot))
}

impl Image {
    pub fn parent(&self) -> CephResult<Option<RelatedImage>> {
        Ok(self.parent_link()?.map(|(parent, _)| parent))
    }

    /// Returns the parent, and whether the parent or its cloned snapshot has been deleted.
    pub fn parent_link(&self) -> CephResult<Option<(RelatedImage, bool)>> {
        let mut parent = ffi::LinkedImage::default();
        let mut snapshot = ffi::SnapSpec::default();
        // SAFETY: the image is open, and both structs outlive the call.
        let status = unsafe { ffi::rbd_get_parent(self.raw, &raw mut parent, &raw mut snapshot) };
        if self.check(status, "read the parent of").if_present()?.is_none() {
            return Ok(None);
        }
        let is_deleted = parent.trash || snapshot.namespace_type != ffi::RBD_SNAP_NAMESPACE_TYPE_USER;
        // SAFETY: librbd has filled both structs, and each is freed once.
        let parent = unsafe {
            ffi::rbd_snap_spec_cleanup(&raw mut snapshot);
            self.relative(parent)?
        };
        Ok(Some((parent, is_deleted)))
    }

    /// Returns the clones of the selected snapshot.
    pub fn children(&self) -> CephResult<Vec<RelatedImage>> {
        // SAFETY: the buffer has room for `count` entries.
        let (status, raw) =
            with_growing_buffer(|buffer, count| unsafe { ffi::rbd_list_children3(self.raw, buffer, count) });
        self.check(status, "list the clones of")?;
        // SAFETY: librbd filled these entries, and none is used again.
        let children: Vec<_> = raw.into_iter().map(|child| unsafe { self.relative(child) }).collect();
        // An error is returned only now, so that the strings of every entry have been freed.
        children.into_iter().collect()
    }

    /// Converts librbd's description of a linked image, and frees the strings in that description.
    ///
    /// # Safety
    /// librbd must have filled `link`, and its strings must not be used again.
    unsafe fn relative(&self, mut link: ffi::LinkedImage) -> CephResult<RelatedImage> {
        let number = link.pool_id;
        // SAFETY: librbd has filled `link`, so each pointer is a C string.
        let [namespace, id, name] =
            [link.pool_namespace, link.image_id, link.image_name].map(|text| unsafe { owned_string(text) });
        // SAFETY: the strings have been copied, and are freed only here.
        unsafe { ffi::rbd_linked_image_spec_cleanup(&raw mut link) };
        let unusable = || CephError::new(Errno::INVAL, format_args!("follow the link to image {name:?}"));
        let (Ok(number), Ok(namespace), Ok(name)) =
            (u32::try_from(number), Namespace::new(&namespace), ImageName::new(&name))
        else {
            return Err(unusable());
        };
        let pool = Pool::by_number(self.pool.cluster(), PoolNumber(number), &namespace)?.ok_or_else(unusable)?;
        Ok(RelatedImage { pool, id: ImageId(id), name })
    }

    /// Copies the data that the image still reads from its parent, and then detaches the image from the parent.
    ///
    /// `report` receives the number of finished objects and the total number. If `report` returns false, the flatten
    /// stops with ECANCELED.
    pub fn flatten(&self, report: &(dyn Fn(u64, u64) -> bool + Sync)) -> CephResult<()> {
        extern "C" fn relay(done: u64, total: u64, report: *mut c_void) -> c_int {
            // SAFETY: the pointer is `data` below, and the reference behind it outlives the flatten.
            let report = unsafe { *report.cast::<&(dyn Fn(u64, u64) -> bool + Sync)>() };
            if report(done, total) { 0 } else { -libc::ECANCELED }
        }
        let data = (&raw const report).cast_mut().cast();
        // SAFETY: the image is open, and librbd calls back only until it returns.
        self.change(|| unsafe { ffi::rbd_flatten_with_progress(self.raw, relay, data) }, "flatten")
    }
}
