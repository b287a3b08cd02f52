//! Reads and changes an image's directory entry and header without opening it, which would cost
//! three times as much as creating it. These keys are RBD's on-disk format 2.

use std::collections::BTreeMap;
use std::fmt;

use rustix::io::Errno;

use super::encoding::{Encoder, decode_string, decode_u64};
use super::error::{Absent, CephError, CephResult};
use super::layout::Features;
use super::object::WriteOp;
use super::pool::Pool;
use crate::id::ImageName;

pub(super) const DIRECTORY: &str = "rbd_directory";
const NAME_PREFIX: &str = "name_";
const METADATA_PREFIX: &str = "metadata_";

/// RBD's own ID of an image. Unlike a name, it is never used again.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct ImageId(pub(super) String);

impl ImageId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn header_object(&self) -> String {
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
    pub features: Features,
    /// The keys that were asked for and are set.
    pub metadata: BTreeMap<String, Vec<u8>>,
}

fn damaged(what: impl fmt::Display) -> CephError {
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

    /// `None` if the image has no header: its creation or removal was cut short.
    pub fn header(&self, id: &ImageId, metadata_keys: &[&str]) -> CephResult<Option<Header>> {
        let prefixed: Vec<String> = metadata_keys.iter().map(|key| format!("{METADATA_PREFIX}{key}")).collect();
        let keys: Vec<&str> = prefixed.iter().map(String::as_str).chain(["size", "order", "features"]).collect();
        let action = format!("read the header of image {id}");
        let Some(omap) = self.read_omap_keys(&id.header_object(), &keys, action).if_present()? else {
            return Ok(None);
        };
        let decode = || {
            let metadata = omap
                .iter()
                .filter_map(|(key, value)| Some((key.strip_prefix(METADATA_PREFIX)?.to_owned(), value.clone())));
            Some(Header {
                size: decode_u64(omap.get("size")?)?,
                object_size: 1_u64.checked_shl((*omap.get("order")?.first()?).into())?,
                features: Features(decode_u64(omap.get("features")?)?),
                metadata: metadata.collect(),
            })
        };
        decode().map(Some).ok_or_else(|| damaged(id.header_object()))
    }

    /// Applies `changes` (`None` removes a key) if `guard` still has the given value, empty for
    /// unset. Fails with ECANCELED if it has not, and with ENOENT if the image is gone.
    pub fn swap_metadata(
        &self,
        id: &ImageId,
        guard: (&str, &[u8]),
        changes: &[(&str, Option<&[u8]>)],
    ) -> CephResult<()> {
        let mut op = WriteOp::new().assert_exists().assert_omap(&format!("{METADATA_PREFIX}{}", guard.0), guard.1)?;
        let mut pairs = Encoder::default().length(changes.iter().filter(|(_, value)| value.is_some()).count());
        for (key, value) in changes {
            match value {
                Some(value) => pairs = pairs.string(key).string(value),
                None => op = op.call(c"rbd", c"metadata_remove", &Encoder::default().string(key)),
            }
        }
        op.call(c"rbd", c"metadata_set", &pairs).apply(
            self,
            &id.header_object(),
            format_args!("write metadata of image {id}"),
        )
    }
}
