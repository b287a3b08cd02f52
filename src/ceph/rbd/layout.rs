//! The features, object size, striping and data pool of a new image, and the librbd call that creates the image.

use std::ffi::c_int;
use std::{fmt, ptr};

use crate::ceph::error::{CephResult, c_string};
use crate::ceph::ffi;
use crate::ceph::pool::Pool;
use crate::id::{ImageName, PoolName};

/// librbd's default for the size of an image's objects.
pub const DEFAULT_OBJECT_SIZE: u64 = 4 << 20;

/// A set of RBD image features, as the bit mask that Ceph uses.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Features(pub u64);

impl Features {
    pub const LAYERING: Self = Self(1);
    pub const STRIPING: Self = Self(1 << 1);
    pub const EXCLUSIVE_LOCK: Self = Self(1 << 2);
    pub const OBJECT_MAP: Self = Self(1 << 3);
    pub const FAST_DIFF: Self = Self(1 << 4);
    pub const DEEP_FLATTEN: Self = Self(1 << 5);
    pub const JOURNALING: Self = Self(1 << 6);
    pub const DATA_POOL: Self = Self(1 << 7);
    pub const OPERATIONS: Self = Self(1 << 8);
    pub const MIGRATING: Self = Self(1 << 9);
    pub const NON_PRIMARY: Self = Self(1 << 10);

    /// Ceph's names, by bit number.
    const NAMES: [&str; 11] = [
        "layering",
        "striping",
        "exclusive-lock",
        "object-map",
        "fast-diff",
        "deep-flatten",
        "journaling",
        "data-pool",
        "operations",
        "migrating",
        "non-primary",
    ];

    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |bit: usize| Self::NAMES.get(bit).map_or_else(|| format!("bit {bit}"), ToString::to_string);
        let names: Vec<String> = (0..64).filter(|bit| self.0 >> bit & 1 == 1).map(name).collect();
        f.write_str(&names.join(", "))
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Striping {
    pub unit: u64,
    pub count: u64,
}

/// The options of a new image. For each field that is `None`, librbd uses its configured default.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Layout {
    pub features: Option<Features>,
    /// The size of each data object in bytes, which is a power of two.
    pub object_size: Option<u64>,
    pub striping: Option<Striping>,
    pub data_pool: Option<PoolName>,
}

impl Layout {
    /// Returns the layout for a clone of an image whose objects have `parent_object_size` bytes.
    ///
    /// librbd takes the object size and the striping from the parent separately, wherever one of the two is unset.
    /// Such a mixture is refused if the stripe unit exceeds the object size, and can otherwise stripe an image that
    /// was not meant to be striped.
    pub fn for_clone(&self, parent_object_size: u64) -> Self {
        let mut layout = self.clone();
        match (self.object_size, self.striping) {
            (Some(object_size), None) => layout.striping = Some(Striping { unit: object_size, count: 1 }),
            (None, Some(striping)) if striping.unit > parent_object_size => {
                layout.object_size = Some(DEFAULT_OBJECT_SIZE);
            }
            _ => {}
        }
        layout
    }
}

pub(in crate::ceph) struct ImageOptions(pub(in crate::ceph) ffi::OptionsHandle);

impl ImageOptions {
    pub(in crate::ceph) fn new(pool: &Pool, layout: &Layout) -> CephResult<Self> {
        let mut options = Self(ptr::null_mut());
        // SAFETY: the out-pointer is valid; the options are destroyed on drop.
        unsafe { ffi::rbd_image_options_create(&raw mut options.0) };
        for (name, value) in [
            (ffi::RBD_IMAGE_OPTION_FORMAT, Some(2)),
            (ffi::RBD_IMAGE_OPTION_FEATURES, layout.features.map(|features| features.0)),
            (ffi::RBD_IMAGE_OPTION_ORDER, layout.object_size.map(|size| size.trailing_zeros().into())),
            (ffi::RBD_IMAGE_OPTION_STRIPE_UNIT, layout.striping.map(|striping| striping.unit)),
            (ffi::RBD_IMAGE_OPTION_STRIPE_COUNT, layout.striping.map(|striping| striping.count)),
        ] {
            if let Some(value) = value {
                options.set(pool, name, value)?;
            }
        }
        if let Some(data_pool) = &layout.data_pool {
            let name = c_string(data_pool.as_str())?;
            // SAFETY: the options are live, and the string is copied.
            let status =
                unsafe { ffi::rbd_image_options_set_string(options.0, ffi::RBD_IMAGE_OPTION_DATA_POOL, name.as_ptr()) };
            pool.check(status, "set the data pool of an image")?;
        }
        Ok(options)
    }

    pub(in crate::ceph) fn set(&self, pool: &Pool, name: c_int, value: u64) -> CephResult<()> {
        // SAFETY: the options are live.
        pool.check(unsafe { ffi::rbd_image_options_set_uint64(self.0, name, value) }, "set an image option")?;
        Ok(())
    }
}

impl Drop for ImageOptions {
    fn drop(&mut self) {
        // SAFETY: `new` has created the options, and they are destroyed only here.
        unsafe { ffi::rbd_image_options_destroy(self.0) }
    }
}

impl Pool {
    pub(in crate::ceph) fn create_image(&self, name: &ImageName, size: u64, layout: &Layout) -> CephResult<()> {
        let c_name = c_string(name.as_str())?;
        let options = ImageOptions::new(self, layout)?;
        // SAFETY: all three handles and the name outlive the call.
        let call = || unsafe { ffi::rbd_create4(self.raw(), c_name.as_ptr(), size, options.0) };
        self.change(call, format_args!("create image {name}"))
    }
}
