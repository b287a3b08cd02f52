//! The destination of a move, and the checks that a volume can go there. Nothing here changes an image.

use std::fmt;

use secrecy::{ExposeSecret, SecretString};

use crate::ceph::{Features, ImageHeader, Layout, Mirroring, Pool, PoolStatus, Striping};
use crate::cephcsi::entry_of;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure, error};
use crate::id::{ClusterId, PoolName};
use crate::kms::Encryption;
use crate::session::{Backend, Session};
use crate::store::volume::{repair, torn_copy};
use crate::store::{SnapshotState, State, VolumeImage, snapshot_records};

/// The features that can be requested for a new image. RBD sets the other features by itself.
const SELECTABLE_FEATURES: [Features; 6] = [
    Features::LAYERING,
    Features::EXCLUSIVE_LOCK,
    Features::OBJECT_MAP,
    Features::FAST_DIFF,
    Features::DEEP_FLATTEN,
    Features::JOURNALING,
];

/// Says where to move a volume.
///
/// A cluster or a pool that is not given stays the same. Without a data pool, the data goes into the pool itself.
pub struct MoveRequest {
    pub cluster: Option<ClusterId>,
    pub pool: Option<PoolName>,
    pub data_pool: Option<PoolName>,
    /// Whether to wait for a volume that is in use, and to keep its target up to date meanwhile.
    pub wait: bool,
    pub dry_run: bool,
}

pub struct Destination {
    pub session: Session,
    pub pool: Pool,
    pub data_pool: Pool,
}

impl MoveRequest {
    /// Returns where an image in the pool `origin` would go.
    pub fn destination_from(&self, backend: &Backend, origin: &Pool, secrets: &Secrets) -> Result<Destination> {
        let cluster = self.cluster.as_ref().unwrap_or(origin.cluster().id());
        let listed = backend.config.cluster_ids();
        ensure!(
            listed.contains(cluster),
            NotFound,
            "clusterID \"{cluster}\" is not in {}",
            backend.config.path().display()
        );
        let mut session = backend.connect_to_other_cluster(cluster, secrets)?;
        if cluster == origin.cluster().id() {
            session = session.within(origin.namespace());
        }
        let pool = match &self.pool {
            Some(name) => require_pool(&session, cluster, name)?,
            None => require_pool(&session, cluster, &PoolName::new(origin.name())?)?,
        };
        let data_pool = match &self.data_pool {
            Some(name) => require_pool(&session, cluster, name)?,
            None => pool.clone(),
        };
        ensure!(
            cluster == origin.cluster().id() || !pool.is_same_as(origin)?,
            Invalid,
            "clusterID \"{cluster}\" leads to the same pool {pool} as \"{}\"",
            origin.cluster().id()
        );
        Ok(Destination { session, pool, data_pool })
    }
}

fn require_pool(session: &Session, cluster: &ClusterId, name: &PoolName) -> Result<Pool> {
    session.pool(name)?.ok_or_else(|| error!(NotFound, "pool \"{name}\" does not exist in cluster \"{cluster}\""))
}

impl Destination {
    /// Whether the image is already in this pool and this data pool.
    pub fn holds(&self, image: &VolumeImage) -> Result<bool> {
        Ok(self.pool.is_same_as(&image.pool)?
            && image.header.data_pool.unwrap_or(image.pool.number()) == self.data_pool.number())
    }

    /// Returns the source's layout, with the data pool of this destination.
    pub fn layout(&self, source: &ImageHeader) -> Result<Layout> {
        let mut features = Features::default();
        for feature in SELECTABLE_FEATURES {
            if source.features.contains(feature) {
                features = features.with(feature);
            }
        }
        // If no data pool were named, librbd would apply its default. Naming the image's own pool means "no data pool".
        let data_pool = Some(PoolName::new(self.data_pool.name())?);
        let striping = source.striping.or(Some(Striping { unit: source.object_size, count: 1 }));
        Ok(Layout { features: Some(features), object_size: Some(source.object_size), striping, data_pool })
    }

    /// Fails if the pools cannot hold a volume, or if the Ceph user may not use them.
    pub fn ensure_usable(&self) -> Result<()> {
        let Self { pool, data_pool, .. } = self;
        let statuses = self.session.cluster.pool_statuses()?;
        let status = |pool: &Pool| statuses.iter().find(|status| status.number() == pool.number());
        ensure!(
            status(pool).is_none_or(|status| !status.is_erasure_coded()),
            Invalid,
            "pool {pool} is erasure coded; give it as --data-pool, and a replicated one as --pool"
        );
        // A lookup ignores an unreadable pool of another application, and would report a volume in that pool as
        // deleted.
        ensure!(
            status(pool).is_none_or(PoolStatus::may_hold_images),
            Precondition,
            "pool {pool} is marked for another application; run `ceph osd pool application enable {} rbd`",
            pool.name()
        );
        ensure!(
            status(data_pool).is_none_or(PoolStatus::allows_overwrites),
            Precondition,
            "pool {data_pool} is erasure coded, and needs allow_ec_overwrites"
        );
        for pool in [pool, data_pool] {
            ensure!(
                !pool.is_read_denied(),
                Denied,
                "the Ceph user may not use pool {pool}; give it the cap osd 'profile rbd'"
            );
        }
        ensure!(
            pool.namespace_exists()?,
            Precondition,
            "RADOS namespace {pool} does not exist; make it with `rbd namespace create {pool}`"
        );
        pool.ensure_not_full(Some(data_pool.number()))
    }

    /// Fails if the image could not be found or opened at this destination. `session` is for the image's cluster.
    pub fn ensure_fit_for(&self, backend: &Backend, session: &Session, image: &VolumeImage) -> Result<()> {
        self.ensure_usable()?;
        self.ensure_name_is_free(image)?;

        let cluster = self.session.cluster.id();
        let mut named_clusters = Vec::new();
        match &image.record {
            Some(record) => {
                if let Some(handle) = &record.handle {
                    named_clusters.push(&handle.cluster);
                }
                named_clusters.push(&record.id.cluster);
            }
            None => named_clusters.push(image.pool.cluster().id()),
        }
        for named in named_clusters {
            ensure!(
                self.session.cluster.answers_to(named) || backend.config.mapped_clusters(named)?.contains(cluster),
                Precondition,
                "its ID names cluster \"{named}\", and would not be looked for in \"{cluster}\"; add \
                 {{\"clusterIDMapping\": {{\"{named}\": \"{cluster}\"}}}} to the list in cluster-mapping.json, for the controller and all nodes"
            );
        }

        if let Some(encryption) = image.encryption()
            && cluster != session.cluster.id()
        {
            self.ensure_same_keys(backend, session, encryption)?;
        }
        Ok(())
    }

    pub fn ensure_name_is_free(&self, image: &VolumeImage) -> Result<()> {
        let is_free = self.pool.image_id(&image.name)?.is_none() || self.pool.is_same_as(&image.pool)?;
        ensure!(
            is_free,
            Conflict,
            "pool {} has another image named {}; rename or remove that first",
            self.pool,
            image.name
        );
        Ok(())
    }

    /// If the source cluster can fetch the passphrases, fails unless the destination gets the same passphrases. Each
    /// clusterID has its own secrets.
    fn ensure_same_keys(&self, backend: &Backend, session: &Session, encryption: &Encryption) -> Result<()> {
        // The secrets for the keys may come only with requests. A move does not change such secrets.
        let Ok(here) = fetch_passphrases(backend, session, encryption) else { return Ok(()) };
        let about = format!("the credentials of clusterID \"{}\" must open the volume too", self.session.cluster.id());
        let there = fetch_passphrases(backend, &self.session, encryption).map_err(|error| error.about(&about))?;
        let is_same = here.iter().map(ExposeSecret::expose_secret).eq(there.iter().map(ExposeSecret::expose_secret));
        ensure!(is_same, Precondition, "{about}, and they give other keys");
        Ok(())
    }
}

/// Returns the passphrase of each key that the KMS has.
fn fetch_passphrases(backend: &Backend, session: &Session, encryption: &Encryption) -> Result<Vec<SecretString>> {
    let provider = backend.key_provider(session, encryption)?;
    let mut passphrases = Vec::new();
    for key in encryption.all_keys() {
        if let Some(passphrase) = provider.fetch(key)? {
            passphrases.push(passphrase);
        }
    }
    Ok(passphrases)
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_location(&self.pool, &self.data_pool))
    }
}

/// Returns where the image is, as `CLUSTER:POOL[+DATA_POOL]`.
pub fn location_of(image: &VolumeImage) -> String {
    format_location(&image.pool, &image.pool.data_pool_of(&image.header).unwrap_or_else(|_| image.pool.clone()))
}

/// Formats a location as `CLUSTER:POOL[+DATA_POOL]`.
fn format_location(pool: &Pool, data_pool: &Pool) -> String {
    let data = if data_pool.number() == pool.number() { String::new() } else { format!("+{}", data_pool.name()) };
    format!("{}:{pool}{data}", pool.cluster().id())
}

pub fn ensure_movable(image: &VolumeImage) -> Result<()> {
    torn_copy::ensure_not_torn(image)?;
    let opened = image.open_without_watch()?;
    ensure!(
        opened.mirroring()? == Mirroring::Off,
        Precondition,
        "{image} is mirrored, and the other site would lose its copy and not find the new one; disable its replication first"
    );
    let record = image.record.as_ref();
    ensure!(
        record.is_none_or(|record| record.replication_owner.is_none()),
        Precondition,
        "{image} is in a volume group, or its replication is being changed; end that first"
    );
    if let Some(group) = opened.group()? {
        bail!(Precondition, "{image} is in the RBD group {group:?}; remove it from the group first");
    }
    ensure!(
        !image.header.features.contains(Features::MIGRATING),
        Precondition,
        "{image} is under `rbd migration`; commit or abort that first"
    );
    // The revert of a deleted volume cannot be finished. Its mark moves with the record, in case of an undelete.
    ensure!(image.state() != State::Reverting, Precondition, "{image} is being reverted; finish that first");
    ensure!(
        repair::requested(image).is_none(),
        Precondition,
        "a repair of {image} is due; stage it once, or cancel that"
    );
    let is_unfinished = snapshot_records(image, "")?
        .iter()
        .any(|record| record.group.is_some() && record.state == SnapshotState::Pending);
    ensure!(
        !is_unfinished,
        Precondition,
        "{image} is in a group snapshot that is unfinished; let that be retried, or delete it"
    );
    if let Some((_, entry)) = entry_of(image)?
        && let Some(group) = entry.group()
    {
        bail!(
            Precondition,
            "{image} is in ceph-csi's group snapshot {group}, which only its pool knows; restore what you need, and delete that"
        );
    }
    Ok(())
}
