//! Reads and removes entries in ceph-csi's journal of volume groups and group snapshots. The journal has one RADOS
//! object for each group, and a directory object that maps request names to UUIDs.

use rustix::io::Errno;

use crate::ceph::Pool;
use crate::error::Result;
use crate::id::{CephCsiHandle, ImageName, InstanceId, Uuid};
use crate::params::Strings;
use crate::progress::step;

const PREFIX: &str = "csi.volume.group.";

/// The journal's object for one volume group or group snapshot.
pub struct GroupEntry {
    pub pool: Pool,
    uuid: Uuid,
    values: Strings,
}

fn directory(instance: &InstanceId) -> String {
    format!("csi.groups.{instance}")
}

impl GroupEntry {
    pub fn read(pool: &Pool, uuid: &Uuid) -> Result<Option<Self>> {
        step(format_args!("reading ceph-csi's journal of groups in pool {pool}"));
        let values = pool.read_values(&format!("{PREFIX}{}", uuid.as_str()), "")?;
        Ok(values.map(|values| Self { pool: pool.clone(), uuid: uuid.clone(), values }))
    }

    /// Finds a group by its request name. This also finds a group that has only its key in the directory, and no
    /// object.
    pub fn named(pool: &Pool, instance: &InstanceId, request_name: &str) -> Result<Option<Self>> {
        let value = pool.read_value(&directory(instance), &format!("{PREFIX}{request_name}"))?;
        let Some(uuid) = Uuid::at_end_of(&String::from_utf8_lossy(&value)) else { return Ok(None) };
        let mut values = Self::read(pool, &uuid)?.map(|entry| entry.values).unwrap_or_default();
        values.insert("csi.volname".to_owned(), request_name.to_owned());
        Ok(Some(Self { pool: pool.clone(), uuid, values }))
    }

    fn object(&self) -> String {
        format!("{PREFIX}{}", self.uuid.as_str())
    }

    pub fn handle(&self) -> CephCsiHandle {
        CephCsiHandle::new(self.pool.cluster().id(), self.pool.number(), &self.uuid)
    }

    /// Returns the name of a volume group's RBD group.
    pub fn group_name(&self) -> Option<ImageName> {
        ImageName::new(self.values.get("csi.groupname")?).ok()
    }

    pub fn members(&self) -> Vec<CephCsiHandle> {
        self.values.keys().filter_map(|key| CephCsiHandle::parse(key).ok()?).collect()
    }

    /// Whether any member is a snapshot. The key of a snapshot has a value, and the key of a volume is empty.
    pub fn has_snapshots(&self) -> bool {
        self.members().iter().any(|member| self.values.get(&member.to_string()).is_some_and(|name| !name.is_empty()))
    }

    pub fn remove_member(&self, member: &CephCsiHandle) -> Result<()> {
        let key = member.to_string();
        let Some(value) = self.values.get(&key) else { return Ok(()) };
        self.remove_key(&self.object(), &key, value)
    }

    /// Removes the group from the journal. The directory's key is removed first, because only the group's object names
    /// that key.
    pub fn remove(&self, instance: &InstanceId) -> Result<()> {
        if let Some(name) = self.values.get("csi.volname") {
            self.remove_key(&directory(instance), &format!("{PREFIX}{name}"), self.uuid.as_str())?;
        }
        Ok(self.pool.remove_object(&self.object())?)
    }

    /// Removes a key if the key still has this value.
    fn remove_key(&self, object: &str, key: &str, value: &str) -> Result<()> {
        match self.pool.remove_value(object, key, value.as_bytes()) {
            Err(cause) if matches!(cause.errno, Errno::NOENT | Errno::CANCELED) => Ok(()),
            removed => Ok(removed?),
        }
    }
}
