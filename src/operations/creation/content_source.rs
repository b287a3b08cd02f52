//! Reaches a new volume's content source, which may be under another clusterID.

use super::create::Creation;
use crate::ceph::{Image, Pool, RbdSnapshot};
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::id::{ClusterId, ImageName, digest};
use crate::store::{TEMPORARY_SNAPSHOT_PREFIX, VolumeImage};

/// An image, as it is or in one of its snapshots.
#[derive(Clone, Copy)]
pub struct Original<'a>(pub &'a VolumeImage, pub Option<&'a RbdSnapshot>);

impl Original<'_> {
    pub fn size(self) -> u64 {
        self.1.map_or(self.0.header.size, |snapshot| snapshot.size)
    }

    pub fn open(self) -> Result<Image> {
        let mut opened = self.0.peek()?;
        self.1.map_or(Ok(()), |snapshot| opened.select(snapshot))?;
        Ok(opened)
    }
}

/// Where the class's user is unknown, the request counts as one that brings none.
pub fn secrets_for(creation: &Creation<'_>, cluster: &ClusterId) -> Secrets {
    let secrets = &creation.request.secrets;
    let is_refused = !creation.session.cluster.answers_to(cluster)
        && creation
            .controller
            .backend
            .connect(cluster, secrets)
            .is_err_and(|error| error.kind() == Kind::Unauthenticated);
    if is_refused { secrets.without_ceph_user() } else { secrets.clone() }
}

/// The image's pool, as the new volume's connection sees it. `None` if a clone could not read from there.
pub fn pool_within_reach(creation: &Creation<'_>, image: &VolumeImage) -> Result<Option<Pool>> {
    let (own, other) = (&creation.session.cluster, image.pool.cluster());
    if own.id() == other.id() {
        return Ok(Some(image.pool.clone()));
    }
    if own.fsid()? != other.fsid()? {
        return Ok(None);
    }
    Ok(Pool::by_number(own, image.pool.number(), image.pool.namespace())?.filter(|pool| !pool.is_closed()))
}

/// The name of the snapshot that a volume is read through for this new image.
pub fn temporary_name(new: &ImageName) -> String {
    format!("{TEMPORARY_SNAPSHOT_PREFIX}{}", hex::encode(digest::<16>(&[new.as_str().as_bytes()])))
}
