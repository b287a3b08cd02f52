//! Creates an image without librbd. The image gets the layout of an earlier image that librbd has created, and is
//! created by the same calls on RBD's object class.
//!
//! librbd spends more time on copying its configuration than on all of these calls, and cannot write metadata together
//! with the header. Every OSD serves these calls to clients of every version.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;

use super::header::{DIRECTORY, encode_metadata};
use crate::ceph::connection::cluster::ClientId;
use crate::ceph::error::{Absent, CephError, CephResult};
use crate::ceph::rados::encoding::Encoder;
use crate::ceph::rados::object::WriteOp;
use crate::ceph::rados::omap::Omap;
use crate::ceph::{Features, ImageHeader, ImageId, MetadataChanges, Pool};
use crate::id::{ImageName, Namespace};

/// The features that need only a bit in the header, or an object map.
const SIMPLE_FEATURES: Features = Features(
    Features::LAYERING.0
        | Features::EXCLUSIVE_LOCK.0
        | Features::OBJECT_MAP.0
        | Features::FAST_DIFF.0
        | Features::DEEP_FLATTEN.0,
);
/// The most objects that an image from a template may have. This is far below the limits that librbd checks.
const MAX_OBJECTS: u64 = 1 << 22;
/// Old kernels have no room for a longer image ID.
const MAX_ID_DIGITS: usize = 14;
const DIRECTORY_READY: u8 = 0;
const OBJECT_NONEXISTENT: u8 = 0;
const NO_DATA_POOL: u64 = u64::MAX;

const SETTINGS: [&str; 5] = [
    "rbd_default_features",
    "rbd_default_order",
    "rbd_default_stripe_unit",
    "rbd_default_stripe_count",
    "rbd_default_data_pool",
];

/// The settings of the client and of the pool, which librbd uses to complete the layout of a new image.
#[derive(Eq, PartialEq)]
pub struct LayoutDefaults(Vec<String>, Omap);

/// The features and object size that librbd has chosen for a layout, given the defaults of the cluster and the pool.
#[derive(Clone, Copy)]
pub struct ImageTemplate {
    features: Features,
    object_size: u64,
}

impl ImageTemplate {
    /// Makes a template from the header of a new image. Returns `None` if only librbd can create such an image, for
    /// example because the image is striped, or has a journal or a data pool.
    pub fn of(new: &ImageHeader) -> Option<Self> {
        if !SIMPLE_FEATURES.contains(new.features) || new.data_pool.is_some() {
            return None;
        }
        Some(Self { features: new.features, object_size: new.object_size })
    }

    /// Returns true if an image of this size may be created from the template.
    pub fn fits(self, size: u64) -> bool {
        size.div_ceil(self.object_size) <= MAX_OBJECTS
    }
}

impl Pool {
    pub fn defaults(&self) -> CephResult<LayoutDefaults> {
        let settings = SETTINGS.into_iter().map(|name| self.cluster().setting(name)).collect::<CephResult<_>>()?;
        Ok(LayoutDefaults(settings, self.settings()?))
    }

    /// Returns the librbd settings of the pool. A setting of the namespace overrides a setting of the whole pool.
    pub fn settings(&self) -> CephResult<Omap> {
        let mut settings = Omap::new();
        if !self.namespace().is_default()
            && let Some(whole_pool) = Self::by_number(self.cluster(), self.number(), &Namespace::default())?
        {
            settings = whole_pool.own_settings()?;
        }
        settings.extend(self.own_settings()?);
        Ok(settings)
    }

    /// Returns the librbd settings that are stored in exactly this namespace.
    fn own_settings(&self) -> CephResult<Omap> {
        let found = self.read_omap_prefix("rbd_info", "metadata_conf_", "read the pool's settings").if_present()?;
        Ok(found.unwrap_or_default())
    }

    /// Reserves the name, and creates every part of the image except its header. If the process is killed, `rbd_remove`
    /// or [`Self::clear_stale_name`] removes the parts that exist.
    pub(in crate::ceph) fn begin_image(
        &self,
        name: &ImageName,
        size: u64,
        template: ImageTemplate,
    ) -> CephResult<ImageId> {
        let id = new_image_id(self.cluster().client_id())?;
        let action = format!("create image {name}");
        let entry = Encoder::default().string(name.as_str()).string(id.as_str());
        let mut add_to_directory = WriteOp::new();
        if !self.namespace().is_default() {
            add_to_directory =
                add_to_directory.call(c"rbd", c"dir_state_assert", &Encoder::default().byte(DIRECTORY_READY));
        }
        let link = WriteOp::new().create_new().call(c"rbd", c"set_id", &Encoder::default().string(id.as_str()));
        let both =
            [(add_to_directory.call(c"rbd", c"dir_add_image", &entry), DIRECTORY), (link, &format!("rbd_id.{name}"))];
        match WriteOp::apply_both(self, both, &action)? {
            [Ok(()), Ok(())] => {}
            // A request that timed out may still be applied. The other write is kept, so that a cleanup can find both.
            [Err(cause), _] | [_, Err(cause)] if cause.errno == Errno::TIMEDOUT => return Err(cause),
            // A write has failed, so the other write is undone. If the undo fails too, its error is returned.
            [Err(cause), linked] => {
                if linked.is_ok() {
                    self.remove_name_object(name, &id, &action)?;
                }
                return Err(cause);
            }
            [Ok(()), Err(cause)] => {
                WriteOp::new().call(c"rbd", c"dir_remove_image", &entry).apply(self, DIRECTORY, &action)?;
                return Err(cause);
            }
        }

        if template.features.contains(Features::OBJECT_MAP) {
            let objects = Encoder::default().u64(size.div_ceil(template.object_size)).byte(OBJECT_NONEXISTENT);
            WriteOp::new().call(c"rbd", c"object_map_resize", &objects).apply(
                self,
                &format!("rbd_object_map.{id}"),
                &action,
            )?;
        }
        Ok(id)
    }

    /// Completes an image from [`Self::begin_image`], by writing its header and its metadata in one atomic operation.
    pub fn finish_image(
        &self,
        id: &ImageId,
        size: u64,
        template: ImageTemplate,
        metadata: MetadataChanges,
    ) -> CephResult<ImageHeader> {
        let ImageTemplate { features, object_size } = template;
        let shape = Encoder::default().u64(size).byte(object_size.trailing_zeros() as u8).u64(features.0);
        let prefix = format!("rbd_data.{id}");
        let op = WriteOp::new().create_new().call(c"rbd", c"create", &shape.string(&prefix).u64(NO_DATA_POOL));
        op.call(c"rbd", c"metadata_set", &encode_metadata(&metadata)).apply(
            self,
            &id.header_object(),
            format_args!("create image {id}"),
        )?;
        let metadata = metadata.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Ok(ImageHeader {
            object_prefix: Some(prefix),
            size,
            object_size,
            features,
            striping: None,
            has_fast_diff: features.contains(Features::FAST_DIFF),
            parent_pool: None,
            bad_object_map: false,
            in_group: false,
            data_pool: None,
            metadata,
        })
    }
}

/// Returns a new image ID, which is the client's number followed by a counter that starts at a random value.
///
/// librbd uses a random number in place of the counter, and among 100,000 such numbers two are likely to be equal. If
/// librbd has already used the ID, the RBD directory refuses the ID with EBADF.
fn new_image_id(client: ClientId) -> CephResult<ImageId> {
    static NEXT: LazyLock<Option<AtomicU32>> = LazyLock::new(|| getrandom::u32().ok().map(AtomicU32::new));
    let next = NEXT.as_ref().ok_or_else(|| CephError::new(Errno::IO, "draw an image ID"))?;
    let digits = format!("{:x}{:08x}", client.0, next.fetch_add(1, Ordering::Relaxed));
    Ok(ImageId(digits[digits.len().saturating_sub(MAX_ID_DIGITS)..].to_owned()))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// `tests/driver/host/shortcuts.rs` tests what a create does with an ID that is taken.
    #[test]
    fn image_ids_are_distinct_and_fit_old_kernels_however_long_the_clients_number_is() {
        let mut seen = HashSet::new();
        for client in [0x1, 0x10_a2b3, 0x110_a2b3, u64::MAX] {
            for _ in 0..250_000 {
                let ImageId(id) = new_image_id(ClientId(client)).unwrap();
                assert!(id.len() <= 14 && id.bytes().all(|digit| digit.is_ascii_hexdigit()), "{id}");
                // Another process has a counter of its own, so only the client's number keeps their IDs apart.
                assert!(id.starts_with(&format!("{:x}", client & 0xff_ffff)), "{id}");
                assert!(seen.insert(id));
            }
        }
    }
}
