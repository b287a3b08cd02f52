//! The output of `kubectl get pv -o json`.

use std::path::Path;

use serde::Deserialize;

use crate::config::{Secrets, text};
use crate::error::{Kind, Result, ensure, error};
use crate::legacy::VolumeRef;
use crate::volume::{Backend, Context, State, Stored, Strings};

#[derive(Deserialize)]
pub struct PersistentVolumes {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    csi: Option<Source>,
    #[serde(default)]
    mount_options: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    driver: String,
    pub volume_handle: String,
    #[serde(default)]
    pub fs_type: String,
    #[serde(default)]
    pub volume_attributes: Strings,
}

pub struct PersistentVolume<'a> {
    pub name: &'a str,
    pub source: &'a Source,
    pub mount_options: &'a [String],
}

impl PersistentVolumes {
    /// `-` is the standard input.
    pub fn read(path: &Path) -> Result<Self> {
        let file = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
        let content =
            text::read_up_to(file, 1024).map_err(|cause| error!(Invalid, "cannot read {}: {cause}", path.display()))?;
        let content = content.ok_or_else(|| error!(Invalid, "{} does not exist", path.display()))?;
        serde_json::from_str(text::trim(&content)).map_err(|cause| {
            error!(Invalid, "{} is not the output of `kubectl get pv -o json`: {cause}", path.display())
        })
    }

    /// PVs of which none has the driver would make every volume look like an orphan.
    pub fn of_driver(&self, driver: &str) -> Result<Vec<PersistentVolume<'_>>> {
        let items = self
            .items
            .iter()
            .filter_map(|item| Some((item, item.spec.csi.as_ref().filter(|csi| csi.driver == driver)?)));
        let own: Vec<_> = items
            .map(|(item, source)| PersistentVolume {
                name: &item.metadata.name,
                source,
                mount_options: &item.spec.mount_options,
            })
            .collect();
        ensure!(
            !own.is_empty() || self.items.is_empty(),
            Invalid,
            "no PV has the driver {driver}; give its name with --drivername"
        );
        Ok(own)
    }
}

impl PersistentVolume<'_> {
    pub fn context(&self) -> Result<Context> {
        Context::parse(&self.source.volume_handle, self.source.volume_attributes.clone())
    }

    /// `None` if it is certainly gone. It adopts nothing.
    pub fn image(&self, backend: &Backend) -> Result<Option<Stored>> {
        let (handle, context, secrets) = (&self.source.volume_handle, self.context()?, Secrets::default());
        let found = match backend.static_volume(handle, &context, &secrets) {
            Err(error) if error.kind == Kind::NotFound => None,
            Ok(None) => match VolumeRef::parse(handle)? {
                Some(VolumeRef::Own(id)) => backend.connect(&id.cluster, &secrets)?.volume(&id)?,
                Some(VolumeRef::Legacy(handle)) => backend.legacy_image(&handle, context.image_name(), &secrets)?,
                None => None,
            },
            found => found?.map(|(_, stored)| stored),
        };
        Ok(found.filter(|stored| stored.state() != Some(State::Discarded)))
    }
}
