//! Makes an image like one that librbd has made, by the same calls on RBD's object class.
//!
//! librbd spends more time on copying its configuration than on all of these, and cannot write
//! metadata together with the header. Every OSD serves these calls to clients of every age.

use rustix::io::Errno;

use super::encoding::Encoder;
use super::error::{Absent, CephError, CephResult};
use super::header::{DIRECTORY, encode_metadata};
use super::object::WriteOp;
use super::omap::Omap;
use super::{Features, Header, ImageId, MetadataChanges, Pool};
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
pub struct Defaults(Vec<String>, Vec<Omap>);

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
        let whole = Namespace::default();
        let whole =
            if self.namespace().is_default() { None } else { Self::by_number(self.cluster(), self.number(), &whole)? };
        let overrides = |pool: &Self| {
            Ok(pool
                .read_omap_prefix("rbd_info", "metadata_conf_", "read the pool's settings")
                .if_present()?
                .unwrap_or_default())
        };
        Ok(Defaults(settings, whole.iter().chain([self]).map(overrides).collect::<CephResult<_>>()?))
    }

    /// Claims the name, and makes all of the image but its header. What a kill leaves of it,
    /// `rbd_remove` clears.
    pub fn begin_image(&self, name: &ImageName, size: u64, template: Template) -> CephResult<ImageId> {
        let (id, action) = (self.new_image_id()?, format!("create image {name}"));
        let entry = Encoder::default().string(name.as_str()).string(id.as_str());
        let mut claim = WriteOp::new();
        if !self.namespace().is_default() {
            claim = claim.call(c"rbd", c"dir_state_assert", &Encoder::default().byte(DIRECTORY_READY));
        }
        claim.call(c"rbd", c"dir_add_image", &entry).apply(self, DIRECTORY, &action)?;

        let link = WriteOp::new().create_new().call(c"rbd", c"set_id", &Encoder::default().string(id.as_str()));
        if let Err(cause) = link.apply(self, &format!("rbd_id.{name}"), &action) {
            // A request that timed out may still be applied, and then needs the entry to be found.
            if cause.errno != Errno::TIMEDOUT {
                WriteOp::new().call(c"rbd", c"dir_remove_image", &entry).apply(self, DIRECTORY, &action)?;
            }
            return Err(cause);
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
            parent_pool: None,
            bad_object_map: false,
            in_group: false,
            data_pool: None,
            metadata,
        })
    }

    /// Removes what was written for an image whose name has been cleared meanwhile.
    pub fn remove_if_orphan(&self, id: &ImageId) -> CephResult<()> {
        // The directory twice, since an image enters one list before it leaves the other.
        if self.image_name(id)?.is_some() || self.has_trash_entry(id)? || self.image_name(id)?.is_some() {
            return Ok(());
        }
        [format!("rbd_object_map.{id}"), id.header_object()].iter().try_for_each(|object| self.remove_notes(object))
    }

    /// As librbd's: this client's number, and a random one. The directory refuses one that is in use.
    fn new_image_id(&self) -> CephResult<ImageId> {
        let random = getrandom::u32().map_err(|_| CephError::new(Errno::IO, "draw an image ID"))?;
        let digits = format!("{:x}{random:08x}", self.cluster().client_id().0);
        Ok(ImageId(digits[digits.len().saturating_sub(MAX_ID_DIGITS)..].to_owned()))
    }
}
