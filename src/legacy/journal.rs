//! ceph-csi's journal: an object for each UUID, and a directory from request names to UUIDs.

use rustix::io::Errno;

use super::handle::Uuid;
use crate::ceph::Pool;
use crate::error::{Result, error};
use crate::id::{ImageName, InstanceId, PoolNumber};
use crate::progress::step;
use crate::volume::{Session, Strings};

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
    pub fn is_complete(&self) -> bool {
        self.get("imageid").is_some()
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

    /// The name of the image that a snapshot was taken of.
    pub fn source(&self) -> Option<&str> {
        self.get("source")
    }

    /// `None` if that pool has been deleted.
    pub fn directory_pool(&self, session: &Session) -> Result<Option<Pool>> {
        self.get("journalpool")
            .map_or(Ok(Some(self.pool.clone())), |number| session.pool_numbered(pool_number(number)?))
    }

    /// The directory's key for this entry, if the directory has one.
    pub fn reservation(&self, session: &Session, instance: &InstanceId) -> Result<Option<Reservation>> {
        let (Some(pool), Some(name)) = (self.directory_pool(session)?, self.request_name()) else { return Ok(None) };
        Ok(Reservation::read(&pool, self.kind, instance, name)?.filter(|reservation| reservation.uuid == self.uuid))
    }

    /// The directory's key goes first, since only this object says which it is.
    pub fn remove(&self, session: &Session, instance: &InstanceId) -> Result<()> {
        step(format_args!("clearing ceph-csi's journal in pool {}", self.pool));
        self.reservation(session, instance)?.map_or(Ok(()), |reservation| reservation.remove())?;
        self.remove_object()
    }

    pub fn remove_object(&self) -> Result<()> {
        Ok(self.pool.remove_notes(&self.kind.key(self.uuid.as_str()))?)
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
        let pool = self.image_pool.map_or(Ok(Some(self.pool.clone())), |number| session.pool_numbered(number))?;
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

/// The request names of the volume groups and group snapshots.
pub fn group_names(pool: &Pool, instance: &InstanceId) -> Result<Vec<String>> {
    Ok(pool
        .read_notes(&format!("csi.groups.{instance}"), "csi.volume.group.")?
        .unwrap_or_default()
        .into_keys()
        .collect())
}

fn pool_number(digits: &str) -> Result<PoolNumber> {
    let number = u32::from_str_radix(digits, 16).map(PoolNumber);
    number.map_err(|_| error!(Precondition, "ceph-csi's journal has {digits:?} where a pool number should be"))
}
