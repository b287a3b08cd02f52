//! Marks a volume from its promotion until the other sites follow it, and holds back its demotion meanwhile.
//!
//! `demotion_proof` gives the reason. The marker is written before the promotion, so a kill cannot leave a new primary
//! without a marker. On a secondary copy the marker means nothing.

use serde::{Deserialize, Serialize};

use super::demotion_proof::{DemotionVerdict, judge};
use crate::error::{Result, bail};
use crate::store::VolumeImage;
use crate::store::record::{decode, encode};

const KEY: &str = ".rbd-csi/promoted";

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Marker {
    /// The time of the first report in which a demotion has seen another primary, in seconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other_primary_at: Option<i64>,
}

fn read(image: &VolumeImage) -> Result<Option<Marker>> {
    decode(&image.metadata(KEY)?, format_args!("the metadata {KEY} of {image}"))
}

/// Call it before a promotion.
pub fn mark(image: &VolumeImage) -> Result<()> {
    image.set_site_local_metadata(KEY, Some(encode(&Marker::default())?))
}

pub fn unmark(image: &VolumeImage) -> Result<()> {
    image.set_site_local_metadata(KEY, None)
}

/// A site that has begun to follow a primary also copies the primary's demotion, however late it sees the demotion.
pub fn unmark_if_followed(image: &VolumeImage) -> Result<()> {
    if !image.metadata(KEY)?.is_empty() && image.peek()?.mirror_reports()?.do_all_others_follow() {
        unmark(image)?;
    }
    Ok(())
}

pub fn ensure_demotion_strands_no_writes(image: &VolumeImage) -> Result<()> {
    let Some(marker) = read(image)? else { return Ok(()) };
    if !image.pool.has_mirror_peers()? {
        return Ok(());
    }
    let reports = image.peek()?.mirror_reports()?;
    match judge(&reports, marker.other_primary_at) {
        DemotionVerdict::OthersFollow | DemotionVerdict::OtherIsPrimary => return Ok(()),
        DemotionVerdict::OtherMayBePrimary { report_time } => {
            let marker = Marker { other_primary_at: Some(report_time) };
            image.set_site_local_metadata(KEY, Some(encode(&marker)?))?;
        }
        DemotionVerdict::NobodyFollows => mark(image)?,
    }
    let lagging_site = reports.remote.iter().find(|site| !site.follows()).cloned().unwrap_or_default();
    bail!(
        Busy,
        "{image} was promoted at this site, and the other site does not follow it yet ({lagging_site}). A demotion now \
         would keep the writes since the promotion from ever reaching the other site. Retry in a minute, and resync the \
         other site if it reports a split brain"
    )
}
