//! Gives access to a new volume's content source, which may be under another clusterID.

use super::create::Creation;
use crate::ceph::{Image, Pool, RbdSnapshot};
use crate::config::Secrets;
use crate::error::{Kind, Result};
use crate::id::{ClusterId, ImageName, digest};
use crate::store::{TEMPORARY_SNAPSHOT_PREFIX, VolumeImage};

/// The data that a new volume starts with: a snapshot of an image, or the image's current state if `snapshot` is
/// `None`.
#[derive(Clone, Copy)]
pub struct SourceData<'a> {
    pub image: &'a VolumeImage,
    pub snapshot: Option<&'a RbdSnapshot>,
}

impl SourceData<'_> {
    pub fn size(self) -> u64 {
        match self.snapshot {
            Some(snapshot) => snapshot.size,
            None => self.image.header.size,
        }
    }

    pub fn open(self) -> Result<Image> {
        let mut opened = self.image.open_without_watch()?;
        if let Some(snapshot) = self.snapshot {
            opened.select(snapshot)?;
        }
        Ok(opened)
    }
}

/// Returns the secrets with which to connect to the source's cluster. If that is another cluster and it rejects the
/// request's Ceph user, the user is left out, as if the request had brought no Ceph credentials.
pub fn secrets_for(creation: &Creation<'_>, cluster: &ClusterId) -> Secrets {
    let secrets = &creation.request.secrets;
    if creation.session.cluster.answers_to(cluster) {
        return secrets.clone();
    }
    match creation.controller.backend.connect(cluster, secrets) {
        Err(error) if error.kind() == Kind::Unauthenticated => secrets.without_ceph_user(),
        _ => secrets.clone(),
    }
}

/// Opens the source's pool on the new volume's connection. Returns `None` if a clone could not read from that pool,
/// because the pool is in another Ceph cluster or is closed to the new volume's Ceph user.
pub fn pool_within_reach(creation: &Creation<'_>, source: &VolumeImage) -> Result<Option<Pool>> {
    let target_cluster = &creation.session.cluster;
    let source_cluster = source.pool.cluster();
    if target_cluster.id() == source_cluster.id() {
        return Ok(Some(source.pool.clone()));
    }
    if target_cluster.fsid()? != source_cluster.fsid()? {
        return Ok(None);
    }
    let pool = Pool::by_number(target_cluster, source.pool.number(), source.pool.namespace())?;
    Ok(pool.filter(|pool| !pool.is_read_denied()))
}

/// Returns the name of the temporary snapshot through which a source volume is copied to the image `new`.
pub fn temporary_name(new: &ImageName) -> String {
    format!("{TEMPORARY_SNAPSHOT_PREFIX}{}", hex::encode(digest::<16>(&[new.as_str().as_bytes()])))
}
