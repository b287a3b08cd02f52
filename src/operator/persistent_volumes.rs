//! The output of `kubectl get pv -o json`.

use std::path::Path;

use serde::Deserialize;

use crate::config::text;
use crate::error::{Result, error};
use crate::volume::Strings;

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

    pub fn of_driver(&self, driver: &str) -> Vec<PersistentVolume<'_>> {
        let items = self
            .items
            .iter()
            .filter_map(|item| Some((item, item.spec.csi.as_ref().filter(|csi| csi.driver == driver)?)));
        items
            .map(|(item, source)| PersistentVolume {
                name: &item.metadata.name,
                source,
                mount_options: &item.spec.mount_options,
            })
            .collect()
    }
}
