//! `import`: the result of the operation, as the command prints it.

use serde::Serialize;

use super::reports::catalogue::VolumeSummary;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ImportReport {
    #[serde(flatten)]
    pub volume: VolumeSummary,
    pub dry_run: bool,
    pub notes: Vec<String>,
}
