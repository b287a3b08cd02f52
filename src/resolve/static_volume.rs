//! Static volumes: images that go by their names, as ceph-csi's do. A name is no secret, so it must not
//! open an image that has an ID.

use super::by_name::{Wanted, locate_by_name};
use super::lookup;
use crate::cephcsi::is_journaled;
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::id::{ImageName, VolumeRef};
use crate::params::Context;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

/// `None` unless the attributes declare a static volume. An ID of ours wins over them.
pub fn find_static(
    backend: &Backend,
    handle: &str,
    context: &Context,
    secrets: &Secrets,
) -> Result<Option<(Session, VolumeImage)>> {
    let (name, (cluster, pool)) = match (VolumeRef::parse(handle), context.static_location()?) {
        (Ok(Some(VolumeRef::Own(_))), _) | (_, None) => return Ok(None),
        (Ok(Some(VolumeRef::CephCsi(parsed))), Some(place)) if parsed.in_tree_image().is_some() => {
            (context.image_name().unwrap_or(handle), place)
        }
        (_, Some(place)) => (handle, place),
    };
    let name = ImageName::new(name).map_err(|fault| fault.about("the handle of a static volume"))?;
    let located =
        locate_by_name(backend, &cluster, &Wanted { pool: &pool, name: &name, context: Some(context) }, secrets)?
            .ok_or_else(|| error!(NotFound, "image {pool}/{name} does not exist in cluster \"{cluster}\""))?;
    let image = lookup::by_name(&located.session, &pool, &name)?;
    // The message reaches whoever has defined the volume, so it must not give the ID away.
    ensure!(
        image.record.is_none() && !is_journaled(&image)?,
        Precondition,
        "{image} belongs to a volume or snapshot of this driver, so it cannot be a static volume; \
         give the ID as the handle instead, which `rbd-csi volumes --image {name}` prints"
    );
    Ok(Some((located.session, image)))
}
