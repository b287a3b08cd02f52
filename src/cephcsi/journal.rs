//! ceph-csi's journal: an object for each UUID, and a directory from request names to UUIDs.

use rustix::io::Errno;

use crate::ceph::{ImageId, Pool};
use crate::error::{Result, ensure, error};
use crate::fail_point;
use crate::id::{Handle, ImageName, InstanceId, PoolNumber, Uuid};
use crate::params::Strings;
use crate::progress::step;
use crate::session::Session;
use crate::store::VolumeImage;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Kind {
    Volume,
    Snapshot,
}

impl Kind {
    fn word(self) -> &'static str {
        match self {
            Self::Volume => "volume",
            Self::Snapshot => "snap",
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Volume => Self::Snapshot,
            Self::Snapshot => Self::Volume,
        }
    }

    pub fn default_name(self, uuid: &Uuid) -> Result<ImageName> {
        ImageName::new(&format!("csi-{}-{}", if self == Self::Volume { "vol" } else { "snap" }, uuid.as_str()))
    }

    /// The name of a UUID's object, and also of a request's key in the directory.
    fn key(self, of: &str) -> String {
        format!("csi.{}.{of}", self.word())
    }

    fn directory(self, instance: &InstanceId) -> String {
        format!("csi.{}s.{instance}", self.word())
    }
}

/// The object of one UUID.
pub struct Entry {
    kind: Kind,
    pub pool: Pool,
    pub uuid: Uuid,
    values: Strings,
}

impl Entry {
    pub fn read(pool: &Pool, kind: Kind, uuid: &Uuid) -> Result<Option<Self>> {
        step(format_args!("reading ceph-csi's journal in pool {pool}"));
        let values = pool.read_notes(&kind.key(uuid.as_str()), "csi.")?;
        Ok(values.map(|values| Self { kind, pool: pool.clone(), uuid: uuid.clone(), values }))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn request_name(&self) -> Option<&str> {
        self.get(if self.kind == Kind::Volume { "volname" } else { "snapname" })
    }

    pub fn image(&self) -> Result<ImageName> {
        self.get("imagename").map_or_else(|| self.kind.default_name(&self.uuid), ImageName::new)
    }

    /// ceph-csi notes the image's ID when it has made all of it.
    pub fn image_id(&self) -> Option<ImageId> {
        self.get("imageid").map(ImageId::new)
    }

    /// `None` unless it is encrypted.
    pub fn kms(&self) -> Option<&str> {
        self.get("volume.encryptKMS")
    }

    pub fn uses_fscrypt(&self) -> bool {
        self.get("volume.encryptionType") == Some("file")
    }

    /// The claim's namespace.
    pub fn owner(&self) -> Option<&str> {
        self.get("volume.owner")
    }

    /// The group snapshot that it is a member of.
    pub fn group(&self) -> Option<Handle> {
        Handle::parse(self.get("groupid")?).ok()?
    }

    /// The name of the image that a snapshot was taken of.
    pub fn source(&self) -> Option<&str> {
        self.get("source")
    }

    /// `None` if that pool has been deleted.
    pub fn directory_pool(&self, session: &Session) -> Result<Option<Pool>> {
        let open = |number| session.within(self.pool.namespace()).pool_numbered(pool_number(number)?);
        self.get("journalpool").map_or(Ok(Some(self.pool.clone())), open)
    }

    /// The directory's key for this entry, if the directory has one.
    pub fn reservation(&self, session: &Session, instance: &InstanceId) -> Result<Option<Reservation>> {
        let (Some(pool), Some(name)) = (self.directory_pool(session)?, self.request_name()) else { return Ok(None) };
        Ok(Reservation::read(&pool, self.kind, instance, name)?.filter(|reservation| reservation.uuid == self.uuid))
    }

    /// The directory's key goes first, since only this object says which it is.
    pub fn remove(&self, session: &Session, instance: &InstanceId) -> Result<()> {
        fail_point::named("takeover.clear_journal");
        step(format_args!("clearing ceph-csi's journal in pool {}", self.pool));
        self.reservation(session, instance)?.map_or(Ok(()), |reservation| reservation.remove())?;
        self.remove_object()
    }

    pub fn remove_object(&self) -> Result<()> {
        Ok(self.pool.remove_notes(&self.kind.key(self.uuid.as_str()))?)
    }
}

/// An entry that is to be written. Only `hand-back` adds to the journal.
pub struct NewEntry<'a> {
    pub kind: Kind,
    pub uuid: &'a Uuid,
    pub request_name: &'a str,
    /// The claim's namespace, if it is known.
    pub owner: &'a str,
    pub kms: Option<&'a str>,
    pub uses_fscrypt: bool,
    /// The image that a snapshot was taken of.
    pub source: Option<&'a ImageName>,
}

impl NewEntry<'_> {
    pub fn ensure_name_is_free(&self, pool: &Pool, instance: &InstanceId) -> Result<()> {
        let present = Reservation::read(pool, self.kind, instance, self.request_name)?;
        let is_free = present.is_none_or(|present| present.uuid == *self.uuid);
        ensure!(is_free, Precondition, "ceph-csi's journal has another image under the name {:?}", self.request_name);
        Ok(())
    }

    /// In ceph-csi's order. It can be repeated.
    pub fn write(&self, image: &VolumeImage, instance: &InstanceId) -> Result<()> {
        step(format_args!("writing ceph-csi's journal for {image}"));
        let (kind, uuid) = (self.kind, self.uuid.as_str());
        let encryption_type = if self.uses_fscrypt { "file" } else { "block" };
        let values = [
            (if kind == Kind::Volume { "csi.volname" } else { "csi.snapname" }, self.request_name),
            ("csi.imagename", image.name.as_str()),
            ("csi.imageid", image.image_id.as_str()),
            ("csi.source", self.source.map_or("", ImageName::as_str)),
            ("csi.volume.owner", self.owner),
            ("csi.volume.encryptKMS", self.kms.unwrap_or_default()),
            ("csi.volume.encryptionType", if self.kms.is_some() { encryption_type } else { "" }),
        ];
        image.pool.write_notes(&kind.key(uuid), values.into_iter().filter(|(_, value)| !value.is_empty()))?;
        Ok(image.pool.write_notes(&kind.directory(instance), [(kind.key(self.request_name).as_str(), uuid)])?)
    }
}

/// The directory's key for one request.
pub struct Reservation {
    kind: Kind,
    pool: Pool,
    directory: String,
    key: String,
    value: Vec<u8>,
    /// Where the image is, if not beside the directory.
    image_pool: Option<PoolNumber>,
    uuid: Uuid,
}

impl Reservation {
    pub fn read(pool: &Pool, kind: Kind, instance: &InstanceId, request_name: &str) -> Result<Option<Self>> {
        let (directory, key) = (kind.directory(instance), kind.key(request_name));
        let value = pool.read_note(&directory, &key)?;
        if value.is_empty() {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(&value).into_owned();
        let uuid = Uuid::at_end_of(&text)
            .ok_or_else(|| error!(Precondition, "the key {key} of {directory} in pool {pool} is damaged"))?;
        let image_pool = text.split_once('/').map(|(number, _)| pool_number(number)).transpose()?;
        Ok(Some(Self { kind, pool: pool.clone(), directory, key, value, image_pool, uuid }))
    }

    pub fn entry(&self, session: &Session) -> Result<Option<Entry>> {
        let open = |number| session.within(self.pool.namespace()).pool_numbered(number);
        let pool = self.image_pool.map_or(Ok(Some(self.pool.clone())), open)?;
        pool.map_or(Ok(None), |pool| Entry::read(&pool, self.kind, &self.uuid))
    }

    pub fn remove(&self) -> Result<()> {
        match self.pool.remove_note(&self.directory, &self.key, &self.value) {
            // It is gone, or is another UUID's by now.
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

/// Whether this instance of ceph-csi has ever made anything in the pool. Its directories stay for good.
pub fn has_directory(pool: &Pool, instance: &InstanceId) -> Result<bool> {
    for kind in [Kind::Volume, Kind::Snapshot] {
        // No key starts like this, so none is read.
        if pool.read_notes(&kind.directory(instance), "~")?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Those of the snapshots that the directory in this pool lists.
pub fn snapshot_entries(session: &Session, pool: &Pool, instance: &InstanceId) -> Result<Vec<Entry>> {
    let (kind, mut entries) = (Kind::Snapshot, Vec::new());
    for name in pool.read_notes(&kind.directory(instance), &kind.key(""))?.unwrap_or_default().keys() {
        let reservation = Reservation::read(pool, kind, instance, name)?;
        entries.extend(reservation.map(|reservation| reservation.entry(session)).transpose()?.flatten());
    }
    Ok(entries)
}

fn pool_number(digits: &str) -> Result<PoolNumber> {
    let number = u32::from_str_radix(digits, 16).map(PoolNumber);
    number.map_err(|_| error!(Precondition, "ceph-csi's journal has {digits:?} where a pool number should be"))
}
