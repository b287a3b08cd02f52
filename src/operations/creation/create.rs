//! CreateVolume. Under the name's lock in every pool of the class, in this order:
//!
//! 1. Return the volume that has the name, if this is a retry. Otherwise clear the name of what a killed call has left.
//! 2. Return or clear what ceph-csi began under this request's name.
//! 3. Create the image, and fill it from the content source (`populate`).
//! 4. Store its keys, if it is encrypted (`new_keys`).
//! 5. Write the record.
//!
//! Only the last step makes the image a volume, and only then does anybody learn its ID. So an image without a record
//! holds nobody's data. It may lack any part, and is made anew rather than completed. An empty image that follows a
//! template gets its record together with its header.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::clone_source::CloneTicket;
use super::copy::resume_copy;
use super::new_keys::{NewKeys, plan_keys, store_keys};
use super::owner::Owner;
use super::populate::{clone_volume, restore};
use crate::ceph::{CephError, Layout, MetadataChanges, Pool, Template};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};
use crate::fail_point;
use crate::id::{Generation, ImageName, ImageRef, PoolName, VolumeId};
use crate::kms::DEFAULT_KMS;
use crate::operations::Controller;
use crate::operations::cleanup::CleanupRequest;
use crate::operations::takeover::begun_volume;
use crate::operations::volume::delete::dispose;
use crate::operations::volume::describe::{Volume, describe_volume, difference_from_class};
use crate::params::{
    Access, AccessMode, Capability, CapacityRange, Class, Limits, OWNER_KEYS, Placement, Requirement, Strings,
};
use crate::progress::{self, step};
use crate::resolve::finishing;
use crate::session::Session;
use crate::store::lifecycle::TemplateImage;
use crate::store::locks::LockedName;
use crate::store::migration::cutover;
use crate::store::{
    CLUSTER_NAME_KEY, ContentSource, Entry, Home, Record, State, VolumeImage, clear_headless, ensure_unused, lifecycle,
};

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

impl CreateRequest {
    /// Who would hold the volume's keys. Requests of one source that agree in this all clone it, or all copy it.
    pub fn key_holder(&self) -> Option<String> {
        let kms = &self.class.node.encryption.as_ref()?.kms;
        let tenant = self.class.owner.get(OWNER_KEYS[1]).filter(|_| kms != DEFAULT_KMS);
        Some(format!("{kms:?} {tenant:?}"))
    }
}

/// The making of one image, whose name is free and locked.
pub struct Creation<'a> {
    pub controller: &'a Controller,
    pub session: &'a Session,
    pub request: &'a CreateRequest,
    pub ticket: &'a CloneTicket,
    pub lock: &'a LockedName,
    /// The same name in every pool of the class.
    pub all_locks: &'a [LockedName],
    pub name: &'a ImageName,
}

pub fn create_volume(controller: &Controller, request: &CreateRequest, ticket: &CloneTicket) -> Result<Volume> {
    let volume = find_or_make(controller, request, ticket);
    // A call that has cloned nothing may still be the last to keep its source's snapshot.
    ticket.leave().and(volume)
}

fn find_or_make(controller: &Controller, request: &CreateRequest, ticket: &CloneTicket) -> Result<Volume> {
    let class = &request.class;
    let claim = class.owner.get(OWNER_KEYS[1]).zip(class.owner.get(OWNER_KEYS[0]));
    progress::name_claim(claim.map(|(namespace, claim)| format!("{namespace}/{claim}")).unwrap_or_default());
    let name = ImageName::derive(&class.prefix, &controller.backend.instance, &request.name);
    let name = VolumeId::fit_name(&class.cluster, name)?;
    check_request(controller, request)?;
    let (placement, topology) = request.topology.choose(&class.placements)?;

    let session = controller.backend.connect(&class.cluster, &request.secrets)?;
    let (chosen, pools) = pools_of(&session, class, placement)?;
    let locks = pools.iter().map(|pool| LockedName::take(pool, &name)).collect::<Result<Vec<_>>>()?;
    progress::ensure_awaited()?;
    let creation =
        |lock| Creation { controller, session: &session, request, ticket, lock, all_locks: &locks, name: &name };
    controller.cleanup.request(&session, &chosen, CleanupRequest::WatchPool);
    // A retry may prefer another zone than the try that made the volume.
    for lock in &locks {
        if let Some(image) = creation(lock).existing_volume()? {
            return describe_volume(&image);
        }
    }
    // Kubernetes never sends a name again once it has the ID.
    for lock in locks.iter().filter(|_| claim.is_none()) {
        if let Some(image) = creation(lock).moved_volume()? {
            return describe_volume(&image);
        }
    }
    for pool in &pools {
        if let Some(volume) = begun_volume(controller, &session, pool, request)? {
            return Ok(volume);
        }
    }
    let lock = locks.iter().find(|lock| lock.pool().number() == chosen.number());
    let image =
        creation(lock.ok_or_else(|| error!(Internal, "pool {chosen} is not locked"))?).make(placement, topology)?;
    let volume = describe_volume(&image)?;
    tracing::info!(id = %volume.id, pool = %image.pool, bytes = volume.size, "created");
    Ok(volume)
}

fn check_request(controller: &Controller, request: &CreateRequest) -> Result<()> {
    let CreateRequest { capabilities, class, .. } = request;
    capabilities.iter().try_for_each(Capability::check_supported)?;
    ensure!(
        request.source.is_some() || capabilities.iter().any(|capability| capability.mode != AccessMode::Readers),
        Invalid,
        "a new volume is empty and nothing could ever be read from it; add a data source, or an access mode that writes"
    );
    if let Some(encryption) = &class.node.encryption {
        capabilities.iter().try_for_each(|capability| encryption.check_capability(capability))?;
    }
    class.check_mounter(controller.settings.default_mounter)?;
    capabilities.iter().filter_map(Capability::filesystem).try_for_each(|filesystem| class.node.mkfs.check(filesystem))
}

/// The chosen pool, and all of the class's that exist, in the order in which they are locked.
fn pools_of(session: &Session, class: &Class, chosen: &Placement) -> Result<(Pool, Vec<Pool>)> {
    class.check_namespace(&session.access.cluster.namespace)?;
    let open = |parameter, name| {
        session.pool(name)?.ok_or_else(|| {
            error!(MissingPool, "{parameter} \"{name}\" does not exist in cluster \"{}\"", class.cluster)
        })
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
    fn existing_volume(&self) -> Result<Option<VolumeImage>> {
        let mut image = match Entry::read(self.lock.pool(), self.name)? {
            Entry::Absent => return Ok(None),
            Entry::Headless => {
                return clear_headless(self.lock, self.name).map(|()| None).map_err(Error::after_write);
            }
            Entry::Image(image) => *image,
        };
        ensure!(image.arrival().is_none(), Busy, "a volume named {:?} is being moved here; retry", self.request.name);
        ensure!(
            image.departure().is_some() || !finishing::is_copy(self.session, &image)?,
            Conflict,
            "{image} is a copy of another volume, so it is left alone; rename it, or use another volume name"
        );
        match image.state() {
            State::Live | State::Reverting => {
                self.check_same(&image)?;
                return Ok(Some(image));
            }
            State::Filling => {
                self.check_same(&image)?;
                return Ok(Some(resume_copy(self, image)?));
            }
            State::Unrecorded => self.discard_unfinished(&mut image)?,
            State::MoveTarget | State::CompleteMoveTarget | State::AbandonedMoveTarget => {
                bail!(Busy, "a volume named {:?} is being moved here; retry", self.request.name)
            }
            // The image only has to give up the name.
            State::Deleted
            | State::RetainedTombstone
            | State::Tombstone
            | State::Orphan
            | State::SnapshotImage
            | State::CutoverSource
            | State::MovedSource => {}
        }
        image.ensure_not_secondary(&image.peek()?)?;
        dispose(self.controller, self.session, self.lock, &mut image).map_err(Error::after_write)?;
        Ok(None)
    }

    /// The volume that had the name in this pool, and has been moved.
    fn moved_volume(&self) -> Result<Option<VolumeImage>> {
        let (pool, class) = (self.lock.pool(), &self.request.class);
        let destinations = Home::departures_from(pool)?;
        if !destinations.is_empty() && cutover::is_underway_for(pool, self.name)? {
            self.controller.cleanup.request(self.session, pool, CleanupRequest::ScanOrphans);
            bail!(Busy, "a volume named {:?} is being moved; retry", self.request.name);
        }
        for destination in destinations {
            match finishing::find_moved_by_name(self.session, &class.cluster, pool, self.name, &destination) {
                Ok(Some((session, image))) if image.state().is_live() && !finishing::is_copy(&session, &image)? => {
                    return self.check_same(&image).map(|()| Some(image));
                }
                Ok(_) => {}
                Err(error) if error.kind() == Kind::Busy => return Err(error),
                // A pool that is out of this caller's reach must not keep it from its own.
                Err(error) => tracing::warn!("cannot look for a namesake in {destination}: {error}"),
            }
        }
        Ok(None)
    }

    fn owner(&self) -> Owner<'_> {
        Owner::of(&self.request.class, &self.controller.settings)
    }

    fn check_same(&self, image: &VolumeImage) -> Result<()> {
        let (request, record, size) = (self.request, image.own_record()?, image.capacity());
        let minimum = if request.source.is_some() { 0 } else { Capability::minimum_bytes(&request.capabilities) };
        let differences = [
            self.owner().objection_to(image)?,
            (!request.range.admits(size) || size < minimum).then(|| format!("it has {size} bytes")),
            (record.source != request.source).then(|| "it has another content source".to_owned()),
            (record.limits != request.limits).then(|| format!("its limits are {}", record.limits)),
            (!request.topology.admits(&record.topology))
                .then(|| format!("it is in the topology {:?}", record.topology)),
        ];
        match difference_from_class(image, &request.class).or(differences.into_iter().flatten().next()) {
            Some(reason) => bail!(Conflict, "a volume named {:?} exists, but {reason}; use another name", request.name),
            None => Ok(()),
        }
    }

    /// Marks an unfinished image for removal.
    fn discard_unfinished(&self, image: &mut VolumeImage) -> Result<()> {
        step(format_args!("checking that the unfinished {image} is empty"));
        image.pool.drop_dangling_parent(&image.image_id)?;
        let opened = image.peek()?;
        ensure!(
            opened.snapshots()?.is_empty() && !opened.has_data(false)?,
            Conflict,
            "{image} has data or snapshots but no record, so it is left alone; rename it, or use another volume name"
        );
        ensure_unused(image, &opened).map_err(Error::after_write)?;
        lifecycle::abandon_unrecorded(image, self.new_record(Strings::new())?).map_err(Error::after_write)
    }

    fn new_record(&self, parameters: Strings) -> Result<Record> {
        let (pool, request) = (self.lock.pool(), self.request);
        let id = VolumeId::new(
            request.class.cluster.clone(),
            pool.number(),
            &PoolName::new(pool.name())?,
            pool.namespace(),
            ImageRef::fitting(&request.class.cluster, self.name),
            Generation::random()?,
        );
        Ok(Record::new(self.name, id, &request.name, self.controller.backend.instance.as_str(), parameters))
    }

    fn make(&self, placement: &Placement, topology: Strings) -> Result<VolumeImage> {
        let CreateRequest { class, source, limits, range, capabilities, .. } = self.request;
        let mut record = self.new_record(class.kept_in(placement))?;
        record.source = source.clone();
        record.topology = topology;
        record.limits = limits.clone();
        record.access = Some(Access::of(capabilities));
        record.owner = Some(self.owner().digest());
        record.unstaged = source.is_some();

        let layout = class.layout_in(placement);
        match source {
            Some(ContentSource::Snapshot(source)) => restore(self, source, &layout, record),
            Some(ContentSource::Volume(source)) => clone_volume(self, source, &layout, record),
            None => self.make_empty(
                range.choose(Capability::minimum_bytes(capabilities), class.object_size())?,
                &layout,
                record,
            ),
        }
    }

    pub fn create_empty(&self, size: u64, layout: &Layout) -> Result<VolumeImage> {
        self.create_image(|| self.lock.create_image(size, layout))
    }

    fn make_empty(&self, size: u64, layout: &Layout, record: Record) -> Result<VolumeImage> {
        let (pool, templates, keys) = (self.lock.pool(), &self.controller.templates, plan_keys(self, &record, size)?);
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
        let mut image = self.create_empty(size + keys.as_ref().map_or(0, NewKeys::header_bytes), layout)?;
        defaults.into_iter().for_each(|defaults| templates.learn(pool, layout, defaults, &image.header));
        let record = store_keys(self.lock, &mut image, record, keys)?;
        self.finish(image, record, MetadataChanges::new())
    }

    fn create_from(&self, template: Template, size: u64, record: Record) -> Result<VolumeImage> {
        let pool = self.lock.pool();
        let image_id = self.claim_name(|| self.lock.begin_image(size, template))?;

        fail_point::named("create.from_template");
        step(format_args!("writing the header of {pool}/{} from a template", self.name));
        let labels = self.labels(&record, size);
        let new = TemplateImage { pool, name: self.name, image_id, size, template };
        lifecycle::finish_create_from_template(new, record, labels).map_err(Error::after_write)
    }

    fn claim_name<T>(&self, create: impl Fn() -> Result<T, CephError>) -> Result<T> {
        let (pool, name) = (self.lock.pool(), self.name);
        fail_point::named("create.image");
        step(format_args!("creating image {pool}/{name}"));
        let mut created = create();
        let errno = created.as_ref().err().map(|cause| cause.errno);
        // EBADF stands for an image ID that is taken.
        if errno == Some(Errno::BADF) || (errno == Some(Errno::EXIST) && self.lock.clear_stale_name(name)?) {
            created = create();
        }
        created.map_err(|cause| self.explain(cause))
    }

    /// Returns the new image, still without a record.
    pub fn create_image(&self, create: impl Fn() -> Result<(), CephError>) -> Result<VolumeImage> {
        let (pool, name) = (self.lock.pool(), self.name);
        self.claim_name(create)?;
        let image = Entry::read(pool, name).map_err(Error::after_write)?.into_image();
        image.ok_or_else(|| error!(Busy, "image {name} vanished as it was made"))
    }

    /// librbd gives the same error for that as for a wrong layout.
    fn data_pool_without_overwrites(&self) -> Option<&PoolName> {
        let statuses = self.session.cluster.pool_statuses().ok()?;
        let lacks_them =
            |name: &&PoolName| statuses.iter().any(|pool| pool.pool_name == name.as_str() && !pool.takes_overwrites());
        let here = self.request.class.placements.iter().filter(|place| place.pool.as_str() == self.lock.pool().name());
        here.filter_map(|place| place.data_pool.as_ref()).find(lacks_them)
    }

    fn explain(&self, cause: CephError) -> Error {
        let errno = cause.errno;
        let error = match errno {
            Errno::INVAL | Errno::OPNOTSUPP | Errno::DOM => match self.data_pool_without_overwrites() {
                Some(name) => {
                    error!(Precondition, "dataPool \"{name}\" is erasure coded, and needs allow_ec_overwrites")
                }
                None => Error::from(cause)
                    .with_kind(Kind::Invalid)
                    .about("librbd refused the layout (stripeUnit must divide the object size)"),
            },
            Errno::NOENT => self.lock.pool().ensure_not_full(None).err().unwrap_or_else(|| {
                Error::from(cause).with_kind(Kind::Busy).about("the source has just been renamed or deleted")
            }),
            _ => cause.into(),
        };
        // A request that timed out may still be applied.
        let left_nothing = errno != Errno::TIMEDOUT && matches!(self.lock.pool().image_id(self.name), Ok(None));
        if left_nothing { error } else { error.after_write() }
    }

    /// Makes the image a volume, with its owner's names and its limits, on top of `changes`.
    pub fn finish(&self, mut image: VolumeImage, record: Record, mut changes: MetadataChanges) -> Result<VolumeImage> {
        changes.extend(self.labels(&record, image.header.size));
        lifecycle::finish_create(&mut image, record, changes).map_err(Error::after_write)?;
        Ok(image)
    }

    pub fn labels(&self, record: &Record, size: u64) -> MetadataChanges {
        let (settings, mut changes) = (&self.controller.settings, MetadataChanges::new());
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
