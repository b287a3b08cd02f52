//! Makes an image like one that librbd has made, by the same calls on RBD's object class.
//!
//! librbd spends more time on copying its configuration than on all of these, and cannot write
//! metadata together with the header. Every OSD serves these calls to clients of every age.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;

use super::header::{DIRECTORY, encode_metadata};
use crate::ceph::connection::cluster::ClientId;
use crate::ceph::error::{Absent, CephError, CephResult};
use crate::ceph::rados::encoding::Encoder;
use crate::ceph::rados::object::WriteOp;
use crate::ceph::rados::omap::Omap;
use crate::ceph::{Features, Header, ImageId, MetadataChanges, Pool};
use crate::id::{ImageName, Namespace};

/// Those that take no more than a bit in the header, and the object map.
const SIMPLE: Features = Features(
    Features::LAYERING.0
        | Features::EXCLUSIVE_LOCK.0
        | Features::OBJECT_MAP.0
        | Features::FAST_DIFF.0
        | Features::DEEP_FLATTEN.0,
);
/// Far below where librbd has anything to check.
const MAX_OBJECTS: u64 = 1 << 22;
/// Old kernels have room for no longer one.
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

/// All that librbd consults besides a layout: the client's settings, and the pool's.
#[derive(Eq, PartialEq)]
pub struct Defaults(Vec<String>, Omap);

/// What librbd has made of a layout, with the defaults of its cluster and pool.
#[derive(Clone, Copy)]
pub struct Template {
    features: Features,
    object_size: u64,
}

impl Template {
    /// `None` if only librbd can make such an image: it is striped, or has a journal or a data pool.
    pub fn of(new: &Header) -> Option<Self> {
        (SIMPLE.contains(new.features) && new.data_pool.is_none())
            .then_some(Self { features: new.features, object_size: new.object_size })
    }

    pub fn fits(self, size: u64) -> bool {
        size.div_ceil(self.object_size) <= MAX_OBJECTS
    }
}

impl Pool {
    pub fn defaults(&self) -> CephResult<Defaults> {
        let settings = SETTINGS.into_iter().map(|name| self.cluster().setting(name)).collect::<CephResult<_>>()?;
        Ok(Defaults(settings, self.settings()?))
    }

    /// librbd's settings for the pool, with the namespace's on top.
    pub fn settings(&self) -> CephResult<Omap> {
        let whole = Namespace::default();
        let whole =
            if self.namespace().is_default() { None } else { Self::by_number(self.cluster(), self.number(), &whole)? };
        let overrides = |pool: &Self| {
            Ok(pool
                .read_omap_prefix("rbd_info", "metadata_conf_", "read the pool's settings")
                .if_present()?
                .unwrap_or_default())
        };
        let layers = whole.iter().chain([self]).map(overrides).collect::<CephResult<Vec<Omap>>>()?;
        Ok(layers.into_iter().flatten().collect())
    }

    /// Claims the name, and makes all of the image but its header. What a kill leaves of it,
    /// `rbd_remove` or [`Self::clear_stale_name`] clears.
    pub(in crate::ceph) fn begin_image(&self, name: &ImageName, size: u64, template: Template) -> CephResult<ImageId> {
        let (id, action) = (new_image_id(self.cluster().client_id())?, format!("create image {name}"));
        let entry = Encoder::default().string(name.as_str()).string(id.as_str());
        let mut claim = WriteOp::new();
        if !self.namespace().is_default() {
            claim = claim.call(c"rbd", c"dir_state_assert", &Encoder::default().byte(DIRECTORY_READY));
        }
        let link = WriteOp::new().create_new().call(c"rbd", c"set_id", &Encoder::default().string(id.as_str()));
        let both = [(claim.call(c"rbd", c"dir_add_image", &entry), DIRECTORY), (link, &format!("rbd_id.{name}"))];
        match WriteOp::apply_both(self, both, &action)? {
            [Ok(()), Ok(())] => {}
            // A request that timed out may still be applied, and then needs the other's half to be found.
            [Err(cause), _] | [_, Err(cause)] if cause.errno == Errno::TIMEDOUT => return Err(cause),
            [Err(cause), linked] => {
                return linked.map_or(Ok(()), |()| self.remove_name_object(name, &id, &action)).and(Err(cause));
            }
            [Ok(()), Err(cause)] => {
                return WriteOp::new()
                    .call(c"rbd", c"dir_remove_image", &entry)
                    .apply(self, DIRECTORY, &action)
                    .and(Err(cause));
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

    /// Writes the header and the metadata in one step.
    pub fn finish_image(
        &self,
        id: &ImageId,
        size: u64,
        template: Template,
        metadata: MetadataChanges,
    ) -> CephResult<Header> {
        let Template { features, object_size } = template;
        let shape = Encoder::default().u64(size).byte(object_size.trailing_zeros() as u8).u64(features.0);
        let prefix = format!("rbd_data.{id}");
        let op = WriteOp::new().create_new().call(c"rbd", c"create", &shape.string(&prefix).u64(NO_DATA_POOL));
        op.call(c"rbd", c"metadata_set", &encode_metadata(&metadata)).apply(
            self,
            &id.header_object(),
            format_args!("create image {id}"),
        )?;
        let metadata = metadata.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Ok(Header {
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

/// librbd puts a random number after the client's, and among 100,000 of those two are likely to be the same. These count
/// up from a random start. The directory refuses an ID that librbd has drawn too, with EBADF.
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
