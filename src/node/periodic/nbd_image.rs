//! Finds the image behind an nbd device whose daemon has died, from what the kernel or ceph-csi has kept of it.

use crate::resolve;

use crate::ceph::{CephError, ImageId};
use crate::cephcsi::Stash;
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, error};
use crate::host::mapping::{DaemonSpec, MapOptions, Mapping, nbd_options};
use crate::id::{ClusterId, ImageName, Namespace, PoolName, PoolNumber, VolumeRef};
use crate::node::staging::staging_dir::StagingDir;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

/// Why a device has no new daemon.
pub enum Failure {
    /// Its queued writes must never reach the image: the node is fenced, or the image or earlier writes are gone.
    Lost(Error),
    /// A later try may go better.
    Obstacle(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Obstacle(error)
    }
}

impl From<CephError> for Failure {
    fn from(cause: CephError) -> Self {
        Self::Obstacle(cause.into())
    }
}

pub fn image_of(
    backend: &Backend,
    daemon_spec: &DaemonSpec,
    secrets: &Secrets,
) -> Result<(Session, VolumeImage), Failure> {
    let cluster = ClusterId::new(&daemon_spec.cluster)?;
    let session = backend.connect(&cluster, secrets).map_err(|error| {
        // A config that leads to the wrong cluster can be mended.
        if error.kind() == Kind::Precondition { error.with_kind(Kind::Unavailable) } else { error }
    })?;
    let (id, mut searched, mut failure) = (ImageId::new(&daemon_spec.image_id), Vec::new(), None);
    for session in session.in_each_namespace() {
        let Some(pool) = session.pool_numbered(PoolNumber(daemon_spec.pool))? else { continue };
        match VolumeImage::numbered(&pool, &id) {
            Ok(Some(image)) => return Ok((session, image)),
            Ok(None) => searched.push(pool),
            Err(error) => failure = Some(error),
        }
    }
    // A mapped cluster may have answered in place of the image's cluster.
    session.ensure_listed_or_lost(&cluster)?;
    failure.map_or_else(|| resolve::ensure_right_cluster(&session, &searched), Err)?;
    Err(Failure::Lost(error!(NotFound, "its image has been deleted")))
}

/// ceph-csi's cookie is just the handle. The volume's own map options are in its PV, out of reach.
pub fn inherit(
    backend: &Backend,
    owner: String,
    staging_dir: &StagingDir,
    mapping: &Mapping,
    alone: bool,
    secrets: &Secrets,
) -> Result<(Session, VolumeImage, DaemonSpec), Failure> {
    let stash = Stash::read(&staging_dir.directory)?
        .ok_or_else(|| error!(Precondition, "nothing says which image it served"))?;
    let found = match VolumeRef::parse(staging_dir.handle.as_str())? {
        Some(volume) => resolve::find_or_adopt(backend, &volume, Some(&stash.image), secrets),
        None => static_image(backend, &stash, secrets),
    };
    let (session, image) =
        found?.ok_or_else(|| Failure::Lost(error!(NotFound, "volume {} does not exist", staging_dir.handle)))?;
    if (image.pool.name(), image.name.as_str()) != (&stash.pool, &stash.image) {
        let Stash { pool, image: name, .. } = &stash;
        return Err(error!(Precondition, "it served {pool}/{name}, but the handle now leads to {image}").into());
    }
    let daemon_spec = DaemonSpec {
        owner,
        cluster: session.cluster.id().to_string(),
        pool: image.pool.number().0,
        image_id: image.image_id.to_string(),
        alone,
        fencing: None,
        settings_checked: true,
        options: nbd_options(&MapOptions::default()),
        log: mapping.log.clone(),
    };
    Ok((session, image, daemon_spec))
}

fn static_image(backend: &Backend, stash: &Stash, secrets: &Secrets) -> Result<Option<(Session, VolumeImage)>> {
    let config = &backend.config;
    let (mut clusters, namespace) = (config.cluster_ids(), Namespace::new(&stash.rados_namespace)?);
    clusters.retain(|id| config.cluster(id).map_or(true, |entry| entry.namespaces.contains(&namespace)));
    let [cluster] = &clusters[..] else {
        let kind = if clusters.is_empty() { Kind::Unavailable } else { Kind::Precondition };
        return Err(error!(Precondition, "nothing says which cluster this static volume is in").with_kind(kind));
    };
    let session = backend.connect(cluster, secrets)?.within(&namespace);
    let found = resolve::find_by_name(&session, &PoolName::new(&stash.pool)?, &ImageName::new(&stash.image)?)?;
    Ok(found.map(|image| (session, image)))
}
