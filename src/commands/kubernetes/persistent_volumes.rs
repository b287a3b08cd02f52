//! A driver's PVs, and their images.

use serde::Deserialize;

use super::objects::{Objects, name_of};
use crate::config::Secrets;
use crate::error::{Kind, Result, ensure, error};
use crate::id::VolumeRef;
use crate::params::{Context, Strings};
use crate::resolve;
use crate::resolve::finishing;
use crate::session::Backend;
use crate::store::VolumeImage;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    csi: Source,
    #[serde(default)]
    mount_options: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    pub volume_handle: String,
    #[serde(default)]
    pub fs_type: String,
    #[serde(default)]
    pub volume_attributes: Strings,
}

pub struct PersistentVolume<'a> {
    pub name: &'a str,
    pub source: Source,
    pub mount_options: Vec<String>,
}

impl<'a> PersistentVolume<'a> {
    /// PVs of which none has the driver would make every volume look like an orphan.
    pub fn all_in(objects: &'a Objects, driver: &str) -> Result<Vec<Self>> {
        let read = |item| {
            let name = name_of(item);
            let spec = Spec::deserialize(&item["spec"]).map_err(|cause| error!(Invalid, "PV {name}: {cause}"))?;
            Ok(Self { name, source: spec.csi, mount_options: spec.mount_options })
        };
        let own = objects.items.iter().filter(|item| item["spec"]["csi"]["driver"] == driver);
        let own: Vec<_> = own.map(read).collect::<Result<_>>()?;
        ensure!(
            !own.is_empty() || objects.items.is_empty() || objects.classes("StorageClass", driver).next().is_some(),
            Invalid,
            "no PV has the driver {driver}; give its name with --drivername"
        );
        Ok(own)
    }

    pub fn context(&self) -> Result<Context> {
        Context::parse(&self.source.volume_handle, self.source.volume_attributes.clone())
    }

    /// `None` if it is certainly gone. It adopts nothing.
    pub fn image(&self, backend: &Backend) -> Result<Option<VolumeImage>> {
        let (handle, context, secrets) = (&self.source.volume_handle, self.context()?, Secrets::default());
        let found = match resolve::find_static(backend, handle, &context, &secrets) {
            Err(error) if error.kind() == Kind::NotFound => None,
            Ok(None) => match VolumeRef::parse(handle)? {
                Some(volume) => finishing::find_volume(backend, &volume, context.image_name(), &secrets)?,
                None => None,
            },
            found => found?.map(|(_, image)| image),
        };
        Ok(found.filter(|image| !image.state().is_retired()))
    }
}
