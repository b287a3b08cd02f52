//! `import`: gives an existing image a record, and so an ID. Its data is not touched.
//! Under the name's lock, in this order:
//!
//! 1. Find its passphrases, and see that one opens its LUKS header.
//! 2. Name its new keys beside the record, and then store them.
//! 3. Write the record, with those of the snapshots that came with a backup. Only this makes the image a volume.
//! 4. Remove the keys of earlier tries, which can no longer write theirs.
//! 5. With `--force`, erase the evidence that the image was copied under a writer.

mod backup;
mod displaced;
mod keys;
mod torn;
mod tries;
mod undo;

pub use undo::undo_import;

use super::volume::probe::{self, Holds};
use crate::ceph::MetadataChanges;
use crate::cephcsi::{identify, is_encrypted};
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure, error};
use crate::id::{ClusterId, Generation, ImageName, ImageRef, PoolName, VolumeId, VolumeRef};
use crate::operations::Controller;
use crate::operations::catalog::{FoundVolume, Membership, cluster_name_of, find_by_id};
use crate::params::{Access, AccessMode, Class, OWNER_KEYS, Strings};
use crate::resolve;
use crate::resolve::id_for_existing;
use crate::session::{Backend, Session};
use crate::store::lifecycle::Journey;
use crate::store::locks::LockedName;
use crate::store::volume::record::IMPORT_PARAMETER;
use crate::store::{CLUSTER_NAME_KEY, Contents, Inventory, Record, State, User, VolumeImage, lifecycle, users_of};
use displaced::Standing;
use tries::Tries;

pub struct ImportRequest {
    pub cluster: ClusterId,
    pub pool: PoolName,
    pub image: ImageName,
    /// The ID that it had before it lost its record.
    pub id: Option<VolumeId>,
    /// Namespace and name.
    pub claim: Option<(String, String)>,
    pub block: bool,
    /// Empty if none were given.
    pub modes: Vec<AccessMode>,
    pub parameters: Strings,
    pub luks: Luks,
    pub membership: Membership,
    /// Accept a copy whose source was being written while the copy was made.
    pub force: bool,
    pub dry_run: bool,
}

/// It is called only if the keys are needed, so an import can be repeated after that volume has been deleted.
pub type FindVolume = Box<dyn Fn() -> Result<VolumeImage> + Send>;

/// What the operator says of the image's LUKS header.
pub enum Luks {
    /// It has none, or the record that the image has inherited names the keys.
    Unstated,
    /// The key's name is the volume's ID, unless it is given.
    InKms {
        kms: String,
        key: Option<String>,
    },
    /// The image is a copy of the volume that this function finds.
    AsVolume(FindVolume),
    OfWorkload,
}

pub struct Imported {
    pub volume: FoundVolume,
    /// What did not come back, and what is left to do.
    pub notes: Vec<String>,
}

struct Importer<'a> {
    backend: &'a Backend,
    session: Session,
    request: &'a ImportRequest,
    notes: Vec<String>,
}

/// An image that is a volume already keeps its ID and settings.
pub fn import_volume(controller: &Controller, request: &ImportRequest, secrets: &Secrets) -> Result<Imported> {
    let backend = &controller.backend;
    let session = backend.connect(&request.cluster, secrets)?;
    let (lock, mut image) = locked_image(&session, request)?;
    let mut importer = Importer { backend, session, request, notes: Vec::new() };
    let evidence = torn::check(&mut importer, &image)?;
    match displaced::standing(&importer, &image)? {
        Standing::AsItIs => {}
        Standing::Copy => image.record = None,
        Standing::Displaced(record) => {
            let image = displaced::take_back(&mut importer, lock.as_ref(), image, *record)?;
            if lock.is_some() {
                backup::forget_missing_snapshots(&image)?;
                if let Some(evidence) = evidence {
                    evidence.erase(&image)?;
                }
            }
            return importer.result(&image);
        }
    }
    let is_new = image.record.is_none();
    let (mut record, mut changes) = match image.record.clone() {
        Some(record) => (importer.check_volume(&image, record)?, MetadataChanges::new()),
        None => (importer.new_record(&image)?, importer.labels()),
    };
    if is_imported(&record) {
        if let Some(plan) = keys::plan(&mut importer, &image, &record)? {
            image.ensure_not_secondary(&image.peek()?)?;
            changes.extend(lock.as_ref().map(|lock| plan.store(&image, lock)).transpose()?.into_iter().flatten());
            record.parameters.extend(plan.encryption.kms.clone().map(|kms| ("encryptionKMSID".to_owned(), kms)));
            record.encryption = Some(plan.encryption);
        }
        record.parameters.insert(IMPORT_PARAMETER.to_owned(), record.encryption.is_some().to_string());
        changes.extend(backup::snapshot_records(&mut importer, &image, &record)?);
        let Some(lock) = lock else { return importer.result(&VolumeImage { record: Some(record), ..image }) };
        if image.record.as_ref() != Some(&record) {
            if let Some(home) = &record.home {
                home.mark_departure_from_all(&resolve::issuing_pools(&importer.session, &record.id)?)?;
            }
            lock.confirm()?;
            lifecycle::import(&mut image, record, changes)?;
        }
        keys::give_snapshots_own_keys(&image)?;
        Tries::read(&image)?.remove_keys(backend, &importer.session, &image)?;
    }
    if let Some(evidence) = evidence
        && !request.dry_run
    {
        evidence.erase(&image)?;
    }
    if is_new {
        importer.note_snapshots_and_users(&image)?;
    }
    importer.result(&image)
}

/// A dry run takes no lock.
fn locked_image(session: &Session, request: &ImportRequest) -> Result<(Option<LockedName>, VolumeImage)> {
    let name = &request.image;
    ensure!(name.original() == *name, Invalid, "{name} is named like a deleted volume; use undelete, or rename it");
    let pool = resolve::require_by_name(session, &request.pool, name)?.pool;
    let lock = (!request.dry_run).then(|| LockedName::take(&pool, name)).transpose()?;
    let image = resolve::require_by_name(session, &request.pool, name)?;
    if image.record.is_some() {
        request.membership.ensure_not_foreign(&image, cluster_name_of(&image).as_deref())?;
    }
    Ok((lock, image))
}

/// CreateVolume derives an image's name from the request's, so the two are never equal there.
pub fn is_imported(record: &Record) -> bool {
    record.handle.is_none() && record.request_name == record.image
}

fn is_stated_plain(record: &Record) -> bool {
    record.parameters.get(IMPORT_PARAMETER).is_some_and(|value| value == "false")
}

/// For `doctor`: what another `import` of this image would put right.
pub fn import_trouble(image: &VolumeImage) -> Result<Option<&'static str>> {
    let is_unexamined =
        |record: &Record| is_imported(record) && record.encryption.is_none() && !is_stated_plain(record);
    Ok(if keys::borrows_keys(image)? {
        Some("it uses the keys of the volume that it was copied from, and would be lost with that one")
    } else if image.record.as_ref().is_some_and(is_unexamined) && probe::is_luks(image)? {
        Some("it has a LUKS header, but is recorded as plain")
    } else if !Tries::read(image)?.is_empty() {
        Some("an import was cut short, and has left keys in the KMS")
    } else {
        None
    })
}

impl Importer<'_> {
    fn result(self, image: &VolumeImage) -> Result<Imported> {
        let volume = FoundVolume::identify(self.backend, &self.session, image)?;
        Ok(Imported {
            volume: volume.ok_or_else(|| error!(Internal, "{image} is no volume after its import"))?,

            notes: self.notes,
        })
    }

    fn check_volume(&self, image: &VolumeImage, record: Record) -> Result<Record> {
        let id = &record.id;
        ensure!(record.state().is_live(), Precondition, "{image} is unfinished or has been deleted");
        ensure!(
            image.is_where_its_id_leads() || record.handle.is_some(),
            Precondition,
            "{image} has the record of {id}; if it is a copy, give it another name first"
        );
        self.ensure_same_settings(image, &record).map(|()| record)
    }

    fn ensure_same_settings(&self, image: &VolumeImage, record: &Record) -> Result<()> {
        let (request, id) = (self.request, &record.id);
        ensure!(request.id.as_ref().is_none_or(|given| given == id), Conflict, "{image} is the volume {id}");
        let has_claim = |(namespace, name): &(String, String)| -> Result<bool> {
            Ok(image.metadata(OWNER_KEYS[0])? == name.as_bytes()
                && image.metadata(OWNER_KEYS[1])? == namespace.as_bytes())
        };
        let has_access = record.access.as_ref().is_none_or(|access| {
            (access.block || !request.block) && (request.modes.is_empty() || request.modes == access.modes)
        });
        ensure!(
            has_access
                && request.claim.as_ref().map_or(Ok(true), has_claim)?
                && request.parameters.iter().all(|(key, value)| record.parameters.get(key) == Some(value))
                && (is_imported(record) || matches!(request.luks, Luks::Unstated)),
            Conflict,
            "{image} is the volume {id} already, with other settings than these"
        );
        Ok(())
    }

    fn new_record(&mut self, image: &VolumeImage) -> Result<Record> {
        if let Some(found) = identify(&self.session, image, &self.backend.instance)? {
            bail!(Precondition, "{image} is ceph-csi's, and needs no import; its handle is {}", found.handle);
        }
        ensure!(
            !is_encrypted(image, None)?,
            Precondition,
            "ceph-csi has encrypted {image}, and its key goes by its handle; use that, or a static volume"
        );
        image.ensure_not_secondary(&image.peek()?)?;
        let (id, name, source) = (self.choose_id(image)?, &image.name, image.foreign_record()?);
        if let Some(source) = &source {
            self.ensure_not_trimmed(image, source)?;
        }
        let inherited = source.as_ref().map(|source| &source.parameters);
        let parameters = Class::parameters_for_import(inherited, &self.request.parameters)?;
        let mut record = Record::new(name, id, name.as_str(), self.backend.instance.as_str(), parameters);
        (record.contents, record.home) = (Contents::Unknown, displaced::home_for(image, &record));
        record.access = Some(self.access(image, source.as_ref())?);
        match source {
            Some(source) => {
                record = lifecycle::carry_record(&source, Journey::Import, record);
                if !source.id.token.matches_pool(image.pool.name()) {
                    record.topology.clear();
                }
            }
            None if self.request.id.is_some() || !matches!(self.request.luks, Luks::Unstated | Luks::OfWorkload) => {
                self.note_lost_record(&record)
            }
            None => {}
        }
        Ok(record)
    }

    /// A trimmed image that an administrator has taken out of the trash reads as zeros. A clone of that image inherits
    /// the record, and is sound.
    fn ensure_not_trimmed(&self, image: &VolumeImage, record: &Record) -> Result<()> {
        let is_own_record = record.image_id.as_deref() == Some(image.image_id.as_str());
        let was_kept_for_clones = matches!(record.state(), State::Orphan | State::MovedSource);
        ensure!(
            !(record.trimmed && is_own_record && was_kept_for_clones) || self.request.force,
            Precondition,
            "the data of {image} was freed when its retention ended, and the image was kept only for its clones; \
             move it back to the trash"
        );
        Ok(())
    }

    fn choose_id(&self, image: &VolumeImage) -> Result<VolumeId> {
        let (request, name) = (self.request, &image.name);
        let id = request.id.clone().map_or_else(|| id_for_existing(&image.pool, name, Generation::random()?), Ok)?;
        let names_it = [ImageRef::Name(name.clone()), ImageRef::digest_of(name.as_str())].contains(&id.image);
        ensure!(names_it, Invalid, "the ID {id} does not lead to {image}; rename the image to {}", id.image);
        ensure!(
            displaced::can_be_found(self, &id)?,
            Invalid,
            "the ID {id} does not lead to {image}; map its cluster to this one in cluster-mapping.json"
        );
        if request.id.is_some() {
            match find_by_id(self.backend, &VolumeRef::Own(id.clone()), &self.session.secrets) {
                Ok(other) => bail!(Conflict, "the ID {id} is that of {}", other.image),
                Err(absent) if absent.kind() == Kind::NotFound => {}
                Err(error) => return Err(error),
            }
            displaced::ensure_no_renamed_original(self, image, &id)?;
        }
        Ok(id)
    }

    /// What the operator has said wins over the record of the image's source.
    fn access(&self, image: &VolumeImage, source: Option<&Record>) -> Result<Access> {
        let (request, inherited) = (self.request, source.and_then(|source| source.access.as_ref()));
        let block = request.block
            || matches!(request.luks, Luks::OfWorkload)
            || inherited.is_some_and(|access| access.block)
            || probe::probe(image)? == Holds::Other;
        let modes = match inherited {
            _ if !request.modes.is_empty() => request.modes.clone(),
            Some(access) => access.modes.clone(),
            None => vec![AccessMode::OneNode],
        };
        ensure!(block || !modes.contains(&AccessMode::Shared), Invalid, "ReadWriteMany needs --block");
        Ok(Access::new(modes, block))
    }

    /// A copy carries the claim of its source, which is right only for an image that gets its old ID back.
    fn labels(&self) -> MetadataChanges {
        let owner = match self.request.claim.clone() {
            Some((namespace, claim)) => vec![Some(claim), Some(namespace), None],
            None if self.request.id.is_some() => Vec::new(),
            None => vec![None; 3],
        };
        let cluster = self.request.membership.name.clone().map(|name| (CLUSTER_NAME_KEY, Some(name)));
        let labels = OWNER_KEYS.into_iter().zip(owner).chain(cluster);
        labels.map(|(key, value)| (key.to_owned(), value.map(String::into_bytes))).collect()
    }

    fn note_lost_record(&mut self, record: &Record) {
        let lost = [
            (!record.parameters.contains_key("retention")).then_some("retention (--parameter retention=TIME)"),
            Some("parameters such as mounter and mapOptions (--parameter)"),
            Some("limits (a VolumeAttributesClass)"),
            Some("snapshots (their IDs name nothing now)"),
        ];
        let lost = lost.into_iter().flatten().collect::<Vec<_>>().join(", ");
        self.notes.push(format!("the image had no record, so these are not brought back: {lost}"));
    }

    fn note_snapshots_and_users(&mut self, image: &VolumeImage) -> Result<()> {
        let opened = image.peek()?;
        let inventory = Inventory::read(image, &opened)?;
        let (names, users) = (inventory.foreign_names(), users_of(image, &opened)?);
        if !names.is_empty() {
            self.notes.push(format!(
                "the RBD snapshots {names:?} get no IDs, and keep the volume from being deleted until you remove them with `rbd-csi rbd -- snap rm`"
            ));
        }
        if !users.is_empty() {
            self.notes.push(format!("it is in use by {}; that I/O goes on, but a static PV must change to the new ID before it is staged again", User::list(&users)));
        }
        Ok(())
    }
}
