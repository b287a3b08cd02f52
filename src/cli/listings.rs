//! Runs the commands that show what there is and how much space it takes: `volumes`, `snapshots` and `usage`.

use indicatif::HumanBytes;
use serde_json::json;

use super::command_flags::{Listing, ScopeFlags, SnapshotListing};
use super::commands::Run;
use super::output::{Output, table};
use crate::commands::{self, ListedSnapshot, ListedVolume, SnapshotSummary, Sums};
use crate::error::{Kind, Result, ensure};
use crate::operations::catalog::Found;

fn bytes(count: impl Into<Option<u64>>) -> String {
    count.into().map_or_else(|| "-".to_owned(), |count| HumanBytes(count).to_string())
}

pub fn volumes(run: &Run<'_>, listing: &Listing) -> Result<()> {
    let Listing { claim, namespace, image, node, deleted, .. } = listing;
    let is_named = |wanted: &Option<String>, within: Option<&String>, name: Option<&String>| {
        wanted.as_ref().is_none_or(|wanted| match wanted.split_once('/') {
            Some((first, second)) => {
                (within.map(String::as_str), name.map(String::as_str)) == (Some(first), Some(second))
            }
            None => name == Some(wanted),
        })
    };
    let is_wanted = |ListedVolume { summary: volume, nodes, .. }: &ListedVolume| {
        volume.deleted == *deleted
            && is_named(claim, volume.namespace.as_ref(), volume.claim.as_ref())
            && is_named(namespace, None, volume.namespace.as_ref())
            && is_named(image, Some(&volume.pool), Some(&volume.image))
            && node.as_ref().is_none_or(|node| nodes.contains(node))
    };
    let Found { entries: all, unreadable } =
        commands::list_volumes(&run.backend, &run.scope(&listing.scope), is_wanted, !listing.no_space)?;
    let row = |ListedVolume { summary: volume, used_bytes, nodes, .. }: &ListedVolume| {
        let place = volume.retained_until.clone().unwrap_or_else(|| format!("{}/{}", volume.pool, volume.image));
        let nodes = if nodes.is_empty() { "-".to_owned() } else { nodes.join(",") };
        [volume.title(), bytes(volume.size_bytes), bytes(*used_bytes), nodes, place, volume.id.to_string()]
    };
    let header = ["CLAIM OR NAME", "SIZE", "USED", "NODE", if *deleted { "RETAINED UNTIL" } else { "IMAGE" }, "ID"];
    run.print(listing.output.form, &json!({"volumes": all}), || table(header, all.iter().map(row)))?;
    ensure_complete(unreadable)?;
    ensure!(!all.is_empty() || (claim.is_none() && image.is_none()), NotFound, "no volume has that claim or image");
    Ok(())
}

pub fn snapshots(run: &Run<'_>, listing: &SnapshotListing) -> Result<()> {
    let (volume, missing) = match listing.volume.as_ref().map(|name| run.find(name)).transpose() {
        Err(error) if error.kind() == Kind::NotFound => (None, Some(error)),
        found => (found?, None),
    };
    // A deleted volume's snapshots still have its name.
    let deleted = listing.volume.as_ref().filter(|_| missing.is_some()).map(ToString::to_string);
    let is_wanted = |snapshot: &ListedSnapshot| {
        let SnapshotSummary { namespace, volume: claim, .. } = &snapshot.summary;
        let namespace = namespace.as_deref().or_else(|| Some(claim.as_ref()?.split_once('/')?.0));
        volume.as_ref().is_none_or(|(volume, _)| snapshot.is_of(volume))
            && (deleted.is_none() || *claim == deleted)
            && listing.namespace.as_deref().is_none_or(|wanted| namespace == Some(wanted))
    };
    let Found { entries: all, unreadable } =
        commands::search_snapshots(&run.backend, &run.scope(&listing.scope), is_wanted, !listing.no_space)?;
    if let Some(missing) = missing
        && all.is_empty()
    {
        ensure_complete(unreadable)?;
        return Err(missing);
    }
    let all: Vec<_> = all.into_iter().map(|snapshot| snapshot.summary).collect();
    let row = |snapshot: &SnapshotSummary| {
        let volume = snapshot.volume.clone().unwrap_or_else(|| "-".to_owned());
        let id = snapshot.id.as_ref().map_or_else(|| "-".to_owned(), ToString::to_string);
        [
            snapshot.title(),
            volume,
            snapshot.time.clone(),
            bytes(snapshot.size_bytes),
            bytes(snapshot.used_bytes),
            bytes(snapshot.exclusive_bytes),
            id,
        ]
    };
    let header = ["SNAPSHOT", "VOLUME", "TAKEN", "SIZE", "USED", "EXCLUSIVE", "ID"];
    run.print(listing.output.form, &json!({"snapshots": all}), || table(header, all.iter().map(row)))?;
    ensure_complete(unreadable)
}

pub fn usage(run: &Run<'_>, scope: &ScopeFlags, form: Output) -> Result<()> {
    let usage = commands::usage(&run.backend, &run.scope(scope))?;
    let row = |name: String, sums: &Sums| {
        [
            name,
            sums.volumes.to_string(),
            bytes(sums.size_bytes),
            bytes(sums.volume_bytes),
            bytes(sums.snapshot_bytes),
            bytes(sums.tombstone_bytes),
            bytes(sums.retained_bytes),
            bytes(sums.parent_bytes),
            bytes(sums.pending_bytes),
            bytes(sums.total_bytes),
        ]
    };
    let header = |first| {
        [first, "VOLUMES", "SIZE", "USED", "SNAPSHOTS", "TOMBSTONES", "RETAINED", "PARENTS", "PENDING", "TOTAL"]
    };
    let for_people = || {
        let namespaces =
            usage.namespaces.iter().map(|of| row(of.namespace.clone().unwrap_or_else(|| "-".to_owned()), &of.sums));
        let pools = usage.pools.iter().map(|of| {
            let data_pool = of.data_pool.as_ref().map(|name| format!("+{name}")).unwrap_or_default();
            row(format!("{}:{}{data_pool}", of.cluster_id, of.pool), &of.sums)
        });
        let (total, trash) = (bytes(usage.total.total_bytes), bytes(usage.total.trash_bytes));
        format!(
            "{}\n\n{}\n\nTotal: {total}, of which {trash} is in the trash.",
            table(header("NAMESPACE"), namespaces),
            table(header("POOL"), pools)
        )
    };
    run.print(form, &usage, for_people)?;
    ensure_complete(usage.unreadable)
}

/// A command prints what it has found, and then fails if that may not be everything.
fn ensure_complete(unreadable: usize) -> Result<()> {
    ensure!(unreadable == 0, Precondition, "{unreadable} images could not be read, and are left out");
    Ok(())
}
