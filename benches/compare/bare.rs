//! The baseline: the fewest librbd calls that do each operation, with no record, metadata or lock.

use crate::Result;
use crate::contender::{Features, Provisioner, Source, Strings, VOLUME_BYTES, Volume, new_name};
use crate::librbd::Pool;

/// The name of this contender, which is also the name of its pool and of its Ceph user.
pub const NAME: &str = "librbd";

pub struct Bare(pub Pool, pub Features);

impl Provisioner for Bare {
    fn create(&self, source: Source<'_>) -> Result<Volume> {
        let name = new_name("pvc");
        match source {
            Source::Blank => self.0.create(&name, VOLUME_BYTES, self.1.bits())?,
            Source::Shaped(bytes, _) => self.0.create(&name, bytes, self.1.bits())?,
            Source::Snapshot(id) => {
                let (parent, snapshot) = id.split_once('@').ok_or("not a snapshot's ID")?;
                self.0.clone_snapshot(parent, snapshot, &name, self.1.bits())?;
            }
            Source::Volume(parent) => {
                let image = self.0.open(&parent.id)?;
                image.create_snapshot(&name)?;
                self.0.clone_snapshot(&parent.id, &name, &name, self.1.bits())?;
                image.remove_snapshot(&name)?;
            }
        }
        Ok(Volume { id: name, context: Strings::new() })
    }

    fn snapshot(&self, volume: &Volume) -> Result<String> {
        let name = new_name("snapshot");
        self.0.open(&volume.id)?.create_snapshot(&name)?;
        Ok(format!("{}@{name}", volume.id))
    }

    fn delete(&self, volume: &Volume) -> Result<()> {
        self.0.move_to_trash(&volume.id)
    }

    fn list(&self) -> Result<usize> {
        Ok(self.0.images()?.len())
    }

    fn purge(&self) -> Result<()> {
        self.0.purge_trash()
    }

    /// This goes through the trash, because `rbd_remove` would open the image once more.
    fn delete_and_purge(&self, volume: &Volume) -> Result<()> {
        let id = self.0.image_id(&volume.id)?;
        self.0.move_to_trash(&volume.id)?;
        self.0.remove_from_trash(&id)
    }
}
