//! CreateVolume. Under the name's lock in every pool of the class, in this order:
//!
//! 1. Clear the name of what an earlier, killed call left, or return the volume that is there.
//! 2. Create the image, and fill it from the content source.
//! 3. Write the record. Only this makes the image a volume.
//!
//! An image without a record may lack any part, so it is made anew and never completed.
//! An empty image that follows a template gets its record together with its header.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::capability::{Access, AccessMode, Capability};
use super::capacity::CapacityRange;
use super::keys::store_keys;
use super::parameters::{Class, Limits, OWNER_KEYS, Placement, Requirement, Strings};
use super::record::{ContentSource, RECORD_KEY, Record, State, encode};
use super::stored::{Entry, Stored};
use super::{Session, Volume, Volumes, delete};
use crate::ceph::{CephError, Layout, MetadataChanges, NameLock, Pool, Template};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::id::{Generation, ImageName, ImageRef, PoolName, VolumeId};
use crate::progress::{self, step};

const CLUSTER_NAME_KEY: &str = "csi.ceph.com/cluster/name";

pub struct CreateRequest {
    pub name: String,
    pub range: CapacityRange,
    pub capabilities: Vec<Capability>,
    pub class: Class,
    /// The class's, with the mutable parameters on top.
    pub limits: Limits,
    pub source: Option<ContentSource>,
    pub topology: Requirement,
    pub secrets: Secrets,
}

/// The making of one image, whose name is free and locked.
pub(super) struct Creation<'a> {
    pub volumes: &'a Volumes,
    pub session: &'a Session,
    pub request: &'a CreateRequest,
    pub lock: &'a NameLock,
    pub name: &'a ImageName,
}

impl Volumes {
    pub fn create(&self, request: &CreateRequest) -> Result<Volume> {
        let class = &request.class;
        let name = ImageName::derive(&class.prefix, &self.backend.instance, &request.name);
        VolumeId::check_room(&class.cluster, &name)?;
        self.check_request(request)?;
        let (placement, topology) = request.topology.choose(&class.placements)?;

        let session = self.backend.connect(&class.cluster, &request.secrets)?;
        let (chosen, pools) = pools_of(&session, class, placement)?;
        let locks = pools.iter().map(|pool| NameLock::take(pool, name.as_str())).collect::<Result<Vec<_>>>()?;
        let creation = |lock| Creation { volumes: self, session: &session, request, lock, name: &name };
        let volume = NameLock::hold_during(&locks, || {
            // A retry may prefer another zone than the try that made the volume.
            for lock in &locks {
                if let Some(stored) = creation(lock).existing_volume()? {
                    return stored.volume();
                }
            }
            for pool in &pools {
                if let Some(volume) = self.begun_volume(&session, pool, request)? {
                    return Ok(volume);
                }
            }
            let lock = locks.iter().find(|lock| lock.pool().number() == chosen.number());
            creation(lock.ok_or_else(|| error!(Internal, "pool {chosen} is not locked"))?)
                .make(placement, topology)?
                .volume()
        })?;
        self.background.look_after(&session, &chosen);
        self.prepare_trash(&chosen);
        Ok(volume)
    }

    /// Makes sure, once for each pool, that its volumes can be deleted when it is full.
    fn prepare_trash(&self, pool: &Pool) {
        let is_first = progress::lock(&self.pools_with_trash).insert((pool.cluster().id().clone(), pool.number()));
        if is_first && let Err(cause) = pool.create_trash() {
            tracing::warn!("{cause}");
        }
    }

    fn check_request(&self, request: &CreateRequest) -> Result<()> {
        let CreateRequest { capabilities, class, .. } = request;
        capabilities.iter().try_for_each(Capability::check_supported)?;
        ensure!(
            request.source.is_some() || capabilities.iter().any(|capability| capability.mode != AccessMode::Readers),
            Invalid,
            "a new volume is empty and nothing could ever be read from it; add a data source, or an access mode that writes"
        );
        class.check_mounter(self.settings.default_mounter)?;
        capabilities
            .iter()
            .filter_map(Capability::filesystem)
            .try_for_each(|filesystem| class.node.mkfs.check(filesystem))
    }
}

/// The chosen pool, and all of the class's that exist, in the order in which they are locked.
fn pools_of(session: &Session, class: &Class, chosen: &Placement) -> Result<(Pool, Vec<Pool>)> {
    class.check_namespace(&session.access.cluster.namespace)?;
    let open = |parameter, name| {
        session
            .pool(name)?
            .ok_or_else(|| error!(Invalid, "{parameter} \"{name}\" does not exist in cluster \"{}\"", class.cluster))
    };
    chosen.data_pool.as_ref().map(|name| open("dataPool", name)).transpose()?;
    let pool = open("pool", &chosen.pool)?;
    let mut all = BTreeMap::from([(pool.number(), pool.clone())]);
    for other in class.placements.iter().filter(|other| other.pool != chosen.pool) {
        all.extend(session.pool(&other.pool)?.map(|pool| (pool.number(), pool)));
    }
    Ok((pool, all.into_values().collect()))
}

impl Creation<'_> {
    /// The volume that has the name in this pool. If there is none, the name is free afterwards.
    fn existing_volume(&self) -> Result<Option<Stored>> {
        let mut stored = match Entry::read(self.lock.pool(), self.name)? {
            Entry::Absent => return Ok(None),
            Entry::Headless => {
                return delete::clear_headless(self.lock, self.name).map(|()| None).map_err(Error::unsettled);
            }
            Entry::Image(stored) => *stored,
        };
        match stored.state() {
            Some(State::Live) => return self.check_same(&stored).map(|()| Some(stored)),
            Some(State::Copying) => return self.check_same(&stored).and_then(|()| self.resume_copy(stored)).map(Some),
            None => self.discard_unfinished(&mut stored)?,
            Some(State::Deleted | State::Discarded) => {}
        }
        stored.ensure_not_secondary(&stored.peek()?)?;
        self.volumes.dispose(self.session, self.lock, &mut stored).map_err(Error::unsettled)?;
        Ok(None)
    }

    fn check_same(&self, stored: &Stored) -> Result<()> {
        let (request, record, size) = (self.request, stored.own_record()?, stored.capacity());
        let minimum = if request.source.is_some() { 0 } else { Capability::minimum_bytes(&request.capabilities) };
        let differences = [
            (!request.range.admits(size) || size < minimum).then(|| format!("it has {size} bytes")),
            (record.source != request.source).then(|| "it has another content source".to_owned()),
            (record.limits != request.limits).then(|| format!("its limits are {}", record.limits)),
            (!request.topology.admits(&record.topology))
                .then(|| format!("it is in the topology {:?}", record.topology)),
        ];
        match stored.differs_from(&request.class).or(differences.into_iter().flatten().next()) {
            Some(reason) => bail!(Conflict, "a volume named {:?} exists, but {reason}; use another name", request.name),
            None => Ok(()),
        }
    }

    /// Marks an unfinished image for removal. The mark also stops a slow creator from finishing it.
    fn discard_unfinished(&self, stored: &mut Stored) -> Result<()> {
        step(format_args!("checking that the unfinished {stored} is empty"));
        stored.pool.drop_dangling_parent(&stored.image_id)?;
        let image = stored.peek()?;
        ensure!(
            image.snapshots()?.is_empty() && !image.has_data(false)?,
            Conflict,
            "{stored} has data or snapshots but no record, so it is left alone; rename it, or use another volume name"
        );
        delete::ensure_unused(stored, &image).map_err(Error::unsettled)?;
        stored.commit(Record { state: State::Discarded, ..self.new_record(Strings::new())? }).map_err(Error::unsettled)
    }

    fn new_record(&self, parameters: Strings) -> Result<Record> {
        let (pool, request) = (self.lock.pool(), self.request);
        let id = VolumeId::new(
            request.class.cluster.clone(),
            (pool.number(), &PoolName::new(pool.name())?),
            pool.namespace(),
            ImageRef::Name(self.name.clone()),
            Generation::random()?,
        );
        Ok(Record::new(self.name, id, &request.name, self.volumes.backend.instance.as_str(), parameters))
    }

    fn make(&self, placement: &Placement, topology: Strings) -> Result<Stored> {
        let CreateRequest { class, source, limits, range, capabilities, .. } = self.request;
        let record = Record {
            source: source.clone(),
            topology,
            limits: limits.clone(),
            access: Some(Access::of(capabilities)),
            ..self.new_record(class.kept_in(placement))?
        };
        let layout = class.layout_in(placement);
        let (backend, secrets) = (&self.volumes.backend, &self.request.secrets);
        match source {
            Some(ContentSource::Snapshot(source)) => {
                self.restore(&backend.existing_snapshot_id(source, secrets)?, &layout, record)
            }
            Some(ContentSource::Volume(source)) => {
                self.clone_volume(&backend.existing_volume_id(source, secrets)?, &layout, record)
            }
            None => self.make_empty(
                range.choose(Capability::minimum_bytes(capabilities), class.object_size())?,
                &layout,
                record,
            ),
        }
    }

    pub(super) fn create_empty(&self, size: u64, layout: &Layout) -> Result<Stored> {
        self.create_image(|| self.lock.pool().create_image(self.name, size, layout))
    }

    fn make_empty(&self, size: u64, layout: &Layout, record: Record) -> Result<Stored> {
        let (pool, templates, keys) = (self.lock.pool(), &self.volumes.templates, self.plan_keys(&record, None)?);
        let defaults = match keys.is_none().then(|| pool.defaults()).transpose() {
            // librbd knows what to do about that.
            Err(cause) if cause.errno != Errno::TIMEDOUT => None,
            read => read?,
        };
        if let Some(template) = defaults.as_ref().and_then(|defaults| templates.get(pool, layout, defaults))
            && template.fits(size)
        {
            return self.create_from(template, size, record);
        }
        let mut stored = self.create_empty(size + self.header_bytes(), layout)?;
        defaults.into_iter().for_each(|defaults| templates.learn(pool, layout, defaults, &stored.header));
        let record = store_keys(&mut stored, record, keys)?;
        self.finish(stored, record, MetadataChanges::new())
    }

    fn create_from(&self, template: Template, size: u64, record: Record) -> Result<Stored> {
        let pool = self.lock.pool();
        let image_id = self.claim_name(|| pool.begin_image(self.name, size, template))?;
        step(format_args!("writing the header of {pool}/{} from a template", self.name));
        let mut metadata = self.labels(&record, size);
        metadata.insert(RECORD_KEY.to_owned(), Some(encode(&record)?));
        // Without the lock, a retry may be clearing the name, which has no header yet.
        let finish = || {
            self.lock.confirm()?;
            let header = pool.finish_image(&image_id, size, template, metadata)?;
            self.lock.confirm().map(|()| header)
        };
        let clean_up = |error: &Error| {
            if error.kind == Kind::Busy
                && let Err(cause) = pool.remove_if_orphan(&image_id)
            {
                tracing::warn!("{cause}");
            }
        };
        let header = finish().inspect_err(clean_up).map_err(Error::unsettled)?;
        Ok(Stored { pool: pool.clone(), name: self.name.clone(), image_id, header, record: Some(record) })
    }

    fn claim_name<T>(&self, create: impl Fn() -> Result<T, CephError>) -> Result<T> {
        let (pool, name) = (self.lock.pool(), self.name);
        step(format_args!("creating image {pool}/{name}"));
        self.lock.confirm()?;
        let mut created = create();
        if created.as_ref().is_err_and(|cause| cause.errno == Errno::EXIST) && pool.clear_stale_name(name)? {
            created = create();
        }
        created.map_err(|cause| self.explain(cause))
    }

    /// Returns the new image, still without a record.
    pub(super) fn create_image(&self, create: impl Fn() -> Result<(), CephError>) -> Result<Stored> {
        let (pool, name) = (self.lock.pool(), self.name);
        self.claim_name(create)?;
        let read = || {
            let stored = Entry::read(pool, name)?
                .into_image()
                .ok_or_else(|| error!(Busy, "image {name} vanished as it was made"))?;
            // Only a lock that is still held shows that this is the image that was just made.
            self.lock.confirm().map(|()| stored)
        };
        read().map_err(Error::unsettled)
    }

    fn explain(&self, cause: CephError) -> Error {
        let errno = cause.errno;
        let error = match errno {
            Errno::INVAL | Errno::OPNOTSUPP | Errno::DOM => Error::from(cause).with_kind(Kind::Invalid).about(
                "librbd refused the layout (a dataPool that is erasure coded needs allow_ec_overwrites, \
                 and stripeUnit must divide the object size)",
            ),
            Errno::NOENT => self.lock.pool().ensure_not_full(None).err().unwrap_or_else(|| {
                Error::from(cause).with_kind(Kind::Busy).about("the source has just been renamed or deleted")
            }),
            _ => cause.into(),
        };
        // A request that timed out may still be applied.
        let left_nothing = errno != Errno::TIMEDOUT && matches!(self.lock.pool().image_id(self.name), Ok(None));
        if left_nothing { error } else { error.unsettled() }
    }

    /// Makes the image a volume, with its owner's names and its limits, on top of `changes`.
    pub(super) fn finish(&self, mut stored: Stored, record: Record, mut changes: MetadataChanges) -> Result<Stored> {
        changes.extend(self.labels(&record, stored.header.size));
        stored.commit_with(record, changes).map_err(Error::unsettled)?;
        Ok(stored)
    }

    fn labels(&self, record: &Record, size: u64) -> MetadataChanges {
        let (settings, mut changes) = (&self.volumes.settings, MetadataChanges::new());
        // A clone starts with its source's.
        changes.extend(OWNER_KEYS.into_iter().chain([CLUSTER_NAME_KEY]).map(|key| (key.to_owned(), None)));
        if settings.set_metadata {
            let cluster_name = settings.cluster_name.clone().map(|name| (CLUSTER_NAME_KEY.to_owned(), name));
            changes.extend(
                self.request
                    .class
                    .owner
                    .clone()
                    .into_iter()
                    .chain(cluster_name)
                    .map(|(key, value)| (key, Some(value.into()))),
            );
        }
        changes.extend(record.limits.librbd_settings(&Limits::default(), size));
        changes
    }
}
