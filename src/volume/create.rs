//! CreateVolume. Under the name lock, in this order:
//!
//! 1. Clear the name of what an earlier, killed call left, or return the volume that is there.
//! 2. Create the image.
//! 3. Write the record. Only this makes the image a volume.
//!
//! An image without a record may lack any part, so it is made anew and never completed.

use rustix::io::Errno;

use super::capability::{AccessMode, Capability};
use super::capacity::CapacityRange;
use super::parameters::Class;
use super::record::{RECORD_KEY, Record, State};
use super::stored::{Entry, Stored, describe};
use super::{Session, Volume, Volumes, delete};
use crate::ceph::{Image, NameLock, Pool};
use crate::config::Secrets;
use crate::error::{Error, Kind, Result, bail, ensure, error};

use crate::id::{Generation, ImageName, ImageRef, VolumeId};
use crate::progress::{self, step};

const CLUSTER_NAME_KEY: &str = "csi.ceph.com/cluster/name";

pub struct CreateRequest {
    pub name: String,
    pub range: CapacityRange,
    pub capabilities: Vec<Capability>,
    pub class: Class,
    pub secrets: Secrets,
}

impl Volumes {
    pub fn create(&self, request: &CreateRequest) -> Result<Volume> {
        let class = &request.class;
        let name = ImageName::derive(&class.prefix, &self.settings.instance, &request.name);
        VolumeId::check_room(&class.cluster, &name)?;
        let size = self.check_request(request)?;

        let session = self.backend.connect(&class.cluster, &request.secrets)?;
        let pool = pool_of(&session, class)?;
        self.purger.look_after(&session, &pool);
        let id = VolumeId::new(
            class.cluster.clone(),
            (pool.number(), &class.pool),
            pool.namespace(),
            ImageRef::Name(name.clone()),
            Generation::random()?,
        );
        let record = Record::new(&name, id, &request.name, self.settings.instance.as_str(), class.kept.clone());

        let lock = NameLock::take(&pool, &name)?;
        match self.existing_volume(&session, &lock, &record)? {
            Some(stored) => check_same(&stored, request),
            None => {
                create_image(&lock, size, class)?;
                self.write_first_record(&lock, &record, class).map_err(Error::unsettled)?;
                self.prepare_trash(&pool);
                Ok(describe(&record, &pool, size))
            }
        }
    }

    /// Makes sure, once for each pool, that its volumes can be deleted when it is full.
    fn prepare_trash(&self, pool: &Pool) {
        let is_first = progress::lock(&self.pools_with_trash).insert((pool.cluster().id().clone(), pool.number()));
        if is_first && let Err(cause) = pool.create_trash() {
            tracing::warn!("{cause}");
        }
    }

    /// Returns the size to create.
    fn check_request(&self, request: &CreateRequest) -> Result<u64> {
        let CreateRequest { capabilities, class, .. } = request;
        capabilities.iter().try_for_each(Capability::check_supported)?;
        ensure!(
            capabilities.iter().any(|capability| capability.mode != AccessMode::Readers),
            Invalid,
            "a new volume is empty and nothing could ever be read from it; add an access mode that writes"
        );
        class.check_mounter(self.settings.default_mounter)?;
        capabilities
            .iter()
            .filter_map(Capability::filesystem)
            .try_for_each(|filesystem| class.node.mkfs.check(filesystem))?;
        request.range.choose(Capability::minimum_bytes(capabilities), class.layout.object_size)
    }

    /// The live volume that has the name. If there is none, the name is free afterwards.
    fn existing_volume(&self, session: &Session, lock: &NameLock, new: &Record) -> Result<Option<Stored>> {
        match Entry::read(lock.pool(), lock.held_name()?)? {
            Entry::Absent => return Ok(None),
            Entry::Headless => delete::clear_headless(lock).map_err(Error::unsettled)?,
            Entry::Image(mut stored) => {
                match stored.state() {
                    Some(State::Live) => return Ok(Some(*stored)),
                    None => discard(&mut stored, new)?,
                    Some(State::Deleted | State::Discarded) => {}
                }
                delete::dispose(lock, &mut stored).map_err(Error::unsettled)?;
                self.purger.purge(session, lock.pool());
            }
        }
        Ok(None)
    }

    fn write_first_record(&self, lock: &NameLock, record: &Record, class: &Class) -> Result<()> {
        let (pool, name) = (lock.pool(), lock.held_name()?);
        step(format_args!("writing the record of {pool}/{name}"));
        let image_id = pool.image_id(name)?.ok_or_else(|| error!(Busy, "image {name} vanished as it was made"))?;
        // Only a lock that is still held shows that this is the image that was just made.
        lock.held_name()?;

        let encoded = record.encode()?;
        let mut changes = vec![(RECORD_KEY, Some(encoded.as_slice()))];
        if self.settings.set_metadata {
            changes.extend(class.owner.iter().map(|(key, value)| (key.as_str(), Some(value.as_bytes()))));
            changes.extend(self.settings.cluster_name.iter().map(|name| (CLUSTER_NAME_KEY, Some(name.as_bytes()))));
        }
        Ok(pool.swap_metadata(&image_id, (RECORD_KEY, b""), &changes)?)
    }
}

fn pool_of(session: &Session, class: &Class) -> Result<Pool> {
    class.check_namespace(&session.access.cluster.namespace)?;
    let open = |parameter, name| {
        session
            .pool(name)?
            .ok_or_else(|| error!(Invalid, "{parameter} \"{name}\" does not exist in cluster \"{}\"", class.cluster))
    };
    class.layout.data_pool.as_ref().map(|name| open("dataPool", name)).transpose()?;
    open("pool", &class.pool)
}

fn check_same(stored: &Stored, request: &CreateRequest) -> Result<Volume> {
    let size = stored.header.size;
    let fits = request.range.admits(size) && size >= Capability::minimum_bytes(&request.capabilities);
    let wrong_size = (!fits).then(|| format!("it has {size} bytes"));
    if let Some(reason) = stored.differs_from(&request.class).or(wrong_size) {
        bail!(Conflict, "a volume named {:?} exists, but {reason}; use another name", request.name);
    }
    stored.volume().ok_or_else(|| error!(Internal, "{stored} has no record"))
}

/// Marks an unfinished image for removal. The mark also stops a slow creator from finishing it.
fn discard(stored: &mut Stored, new: &Record) -> Result<()> {
    step(format_args!("checking that the unfinished {stored} is empty"));
    let image = Image::peek(&stored.pool, &stored.image_id)?;
    ensure!(
        image.snapshots()?.is_empty() && !image.has_data(false)?,
        Conflict,
        "{stored} has data or snapshots but no record, so it is left alone; rename it, or use another volume name"
    );
    delete::ensure_unused(stored, &image).map_err(Error::unsettled)?;
    let mut record = new.clone();
    record.state = State::Discarded;
    stored.commit(record).map_err(Error::unsettled)
}

fn create_image(lock: &NameLock, size: u64, class: &Class) -> Result<()> {
    let (pool, name) = (lock.pool(), lock.held_name()?);
    step(format_args!("creating image {pool}/{name}"));
    let Err(cause) = pool.create_image(name, size, &class.layout) else { return Ok(()) };
    let errno = cause.errno;
    let error = match errno {
        Errno::INVAL | Errno::OPNOTSUPP | Errno::DOM => Error::from(cause).with_kind(Kind::Invalid).about(
            "librbd refused the layout (a dataPool that is erasure coded needs allow_ec_overwrites, \
             and stripeUnit must divide the object size)",
        ),
        _ => cause.into(),
    };
    // A request that timed out may still be applied.
    let left_nothing = errno != Errno::TIMEDOUT && matches!(pool.image_id(name), Ok(None));
    Err(if left_nothing { error } else { error.unsettled() })
}
