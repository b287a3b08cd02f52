//! What it takes to start an nbd device's daemon again. It follows the label in the device's
//! cookie, so the kernel keeps it. It outlives the process that wrote it, and holds no key.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::{DaemonLog, Label};
use crate::error::{Result, ensure, error};

const MARK: &str = ".recipe-";
/// sysfs shows one page.
const MAX_COOKIE_BYTES: usize = 3000;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonSpec {
    /// Of the drivers on a node, the one that looks after the device.
    pub owner: String,
    pub cluster: String,
    pub pool: u32,
    pub image_id: String,
    /// No other node may use the image.
    pub alone: bool,
    /// As in the publish context.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fencing: Option<String>,
    /// No setting of the pool or the image has given the daemon a cache. Version 0.1 did not look.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub settings_checked: bool,
    /// For rbd-nbd, without their dashes.
    pub options: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<DaemonLog>,
}

impl DaemonSpec {
    pub(super) fn cookie(&self, label: &Label) -> Result<String> {
        let json = serde_json::to_vec(self).map_err(|cause| error!(Internal, "cannot encode a cookie: {cause}"))?;
        let cookie = format!("{label}{MARK}{}", URL_SAFE_NO_PAD.encode(json));
        ensure!(cookie.len() <= MAX_COOKIE_BYTES, Invalid, "mapOptions and cephLogDir are too long for rbd-nbd");
        Ok(cookie)
    }

    pub fn in_cookie(cookie: &str) -> Option<Self> {
        let encoded = cookie.split_once(MARK)?.1.split('.').next()?;
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
    }

    /// Whether the daemon answers writes before Ceph has them, so that its death loses some.
    pub fn has_cache(&self) -> bool {
        let setting = self.options.iter().rev().find_map(|option| option.strip_prefix("rbd-cache="));
        !setting.is_some_and(|value| value == "0" || value.eq_ignore_ascii_case("false"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_cookie_is_read() {
        let json = r#"{"owner":"stateless.rbd.csi/default","cluster":"east","pool":2,"imageId":"10a2b3c4","alone":true,"options":["try-netlink","io-timeout=0","reattach-timeout=300","rbd-cache=false"]}"#;
        assert!(include_str!("../../../docs/formats.md").contains(json));
        let label = Label::parse(&format!("rbd-csi.{0}.{0}.force", "0".repeat(32))).unwrap();
        let cookie = format!("{label}.recipe-{}", URL_SAFE_NO_PAD.encode(json));
        let daemon_spec = DaemonSpec::in_cookie(&cookie).unwrap();
        assert_eq!((daemon_spec.cookie(&label), Label::parse(&cookie)), (Ok(cookie), Some(label)));
        assert!(daemon_spec.alone && !daemon_spec.has_cache());
    }
}
