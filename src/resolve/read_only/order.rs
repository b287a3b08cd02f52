//! The order in which a lookup considers pools, tombstones, moves and copies. Nothing here does I/O.
//!
//! 1. The pools that the ID leads to ([`Stage::OwnPool`]): the pool with the ID's pool name, which survives a failover,
//!    and then the pool with the ID's pool number, which survives a rename.
//! 2. In each of those pools, the volume's name and then the name of its tombstone ([`Stage::Tombstone`]). A delete
//!    renames the image in that direction, so a rename that is under way cannot hide the image from both reads.
//! 3. The places that a move may have taken the volume to, which [`places_after_own_pools`] lists.
//! 4. The choice among the images that have been found, which [`choose`] makes.
//!
//! Before each read, [`next_step`] says whether the read is still needed. An ordinary lookup finds the original image
//! with its first read, and so asks Ceph nothing else.

use crate::id::ClusterId;
use crate::store::markers::pool_history::PoolHistory;

/// The kinds of read that a lookup makes.
#[derive(Clone, Copy, Debug)]
pub enum Stage {
    OwnPool,
    Tombstone,
    /// A pool that a forwarding marker names.
    ForwardedPool,
    /// Every pool of a cluster.
    WholeCluster,
}

#[derive(Debug, Eq, PartialEq)]
pub enum Step {
    Read,
    /// Skip the read if one of the images found so far is mirrored. Only this answer makes the caller ask Ceph that.
    ReadUnlessMirrored,
    Skip,
}

/// Says whether a lookup must make a read of this stage. `has_original` is true once the original image has been found.
pub fn next_step(stage: Stage, has_original: bool) -> Step {
    if has_original {
        return Step::Skip;
    }
    match stage {
        Stage::Tombstone | Stage::ForwardedPool => Step::Read,
        // A mirrored volume cannot be moved, and its failover must not depend on unrelated pools.
        Stage::OwnPool | Stage::WholeCluster => Step::ReadUnlessMirrored,
    }
}

/// What a lookup has found in the pools that the ID leads to, when those pools do not hold the original image.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum InOwnPools {
    Nothing,
    /// Only images whose record does not say whether they are copies, or that have no record.
    UnknownImage,
    /// At least one image that is known to be a copy.
    Copy,
}

/// A forwarding marker in one of the pools that the ID leads to.
pub struct Forwarding<M> {
    pub marker: M,
    /// The cluster of the pool that the marker names.
    pub cluster: ClusterId,
    pub is_in_this_cluster: bool,
}

/// What a lookup knows after it has read the pools that the ID leads to.
pub struct Situation<M> {
    /// The cluster that the lookup is connected to.
    pub this_cluster: ClusterId,
    pub history: PoolHistory,
    pub found: InOwnPools,
    pub forwardings: Vec<Forwarding<M>>,
    /// The ID's cluster and the clusters that it is mapped to, except this cluster. Unused if the ID's pool is intact.
    pub related_clusters: Vec<ClusterId>,
    /// Every cluster of the config. Unused if the ID's pool is intact.
    pub configured_clusters: Vec<ClusterId>,
}

/// One pool, or one whole cluster, to search.
pub struct SearchPlace<M> {
    pub cluster: ClusterId,
    /// The forwarding marker that names the pool. `None` stands for all pools of the cluster.
    pub marker: Option<M>,
    /// True if an error from this place forbids the conclusion that the original image is gone.
    pub must_answer: bool,
}

/// Lists the places to search after the ID's own pools, in order.
///
/// `are_own_pools_mirrored` costs a round trip, so it is called at most once, and only if the answer changes the list.
pub fn places_after_own_pools<M>(
    situation: Situation<M>,
    are_own_pools_mirrored: impl FnOnce() -> bool,
) -> Vec<SearchPlace<M>> {
    let Situation { this_cluster, history, found, forwardings, related_clusters, configured_clusters } = situation;
    let is_missing = found == InOwnPools::Nothing;
    let has_markers = !forwardings.is_empty();

    let mut places = Vec::new();
    let mut in_other_clusters = Vec::new();
    for Forwarding { marker, cluster, is_in_this_cluster } in forwardings {
        let place = SearchPlace { cluster, marker: Some(marker), must_answer: true };
        if is_in_this_cluster {
            places.push(place);
        } else {
            in_other_clusters.push(place);
        }
    }

    if history == PoolHistory::Intact {
        // A mirror carries no forwarding markers, and the other site's pool may have the same number.
        if is_missing && (has_markers || are_own_pools_mirrored()) {
            add_whole_cluster(&mut places, &this_cluster, true);
        }
        for place in in_other_clusters {
            let cluster = place.cluster.clone();
            places.push(place);
            if is_missing {
                add_whole_cluster(&mut places, &cluster, true);
            }
        }
        return places;
    }

    // The pool that issued the ID is not here, so its forwarding markers are missing.
    // After a failover, the volumes at this site must be served while the other site is down.
    let is_failed_over = !is_missing && are_own_pools_mirrored();
    add_whole_cluster(&mut places, &this_cluster, !is_failed_over);
    places.extend(in_other_clusters);
    for cluster in &related_clusters {
        add_whole_cluster(&mut places, cluster, !is_failed_over);
    }
    // The cluster mapping that a move needed may have been removed since.
    if is_missing || (found == InOwnPools::Copy && !is_failed_over) {
        for cluster in &configured_clusters {
            add_whole_cluster(&mut places, cluster, history == PoolHistory::Gone);
        }
    }
    places
}

fn add_whole_cluster<M>(places: &mut Vec<SearchPlace<M>>, cluster: &ClusterId, must_answer: bool) {
    let is_listed = places.iter().any(|place| place.marker.is_none() && place.cluster == *cluster);
    if !is_listed {
        places.push(SearchPlace { cluster: cluster.clone(), marker: None, must_answer });
    }
}

/// What an image's record says about where the record came from.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Provenance {
    Original,
    Copied,
    /// Version 0.1 wrote the record, without an `imageId`.
    Unknown,
    /// The image has no record. It has the name that a handle of ceph-csi leads to.
    Unrecorded,
}

/// One of the images that may be the volume.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub provenance: Provenance,
    pub is_mirrored: bool,
    pub has_moved: bool,
    /// True if a node has staged this image itself, and not only the image that it was copied from.
    pub was_staged: bool,
}

/// The result of [`choose`]. The numbers are indexes into the candidates.
#[derive(Debug, Eq, PartialEq)]
pub enum Choice {
    Nothing,
    Image(usize),
    /// Either image may hold data that the other image lacks.
    Ambiguous(usize, usize),
}

/// Chooses the image that is the volume. The original wins. Without an original, the preferences are an image with a
/// record, then a mirror's copy, and then an image that a move has brought to its pool.
pub fn choose(candidates: &[Candidate]) -> Choice {
    if let Some(original) = candidates.iter().position(|candidate| candidate.provenance == Provenance::Original) {
        // Version 0.2 may have served a copy. Going back to the original would hide what was written since.
        let is_used_copy = |candidate: &Candidate| candidate.provenance == Provenance::Copied && candidate.was_staged;
        return match candidates.iter().position(is_used_copy) {
            Some(copy) => Choice::Ambiguous(original, copy),
            None => Choice::Image(original),
        };
    }
    let preferences: [fn(&Candidate) -> bool; 3] = [
        |candidate| candidate.provenance != Provenance::Unrecorded,
        |candidate| candidate.provenance == Provenance::Copied && candidate.is_mirrored,
        |candidate| candidate.has_moved,
    ];
    let mut remaining: Vec<usize> = (0..candidates.len()).collect();
    for is_preferred in preferences {
        if remaining.iter().any(|index| is_preferred(&candidates[*index])) {
            remaining.retain(|index| is_preferred(&candidates[*index]));
        }
    }
    match remaining[..] {
        [] => Choice::Nothing,
        [only] => Choice::Image(only),
        [first, second, ..] => Choice::Ambiguous(first, second),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_original_ends_a_lookup_and_a_mirrored_image_skips_unrelated_pools() {
        for (stage, without_original) in [
            (Stage::OwnPool, Step::ReadUnlessMirrored),
            (Stage::Tombstone, Step::Read),
            (Stage::ForwardedPool, Step::Read),
            (Stage::WholeCluster, Step::ReadUnlessMirrored),
        ] {
            assert_eq!(next_step(stage, false), without_original, "{stage:?}");
            assert_eq!(next_step(stage, true), Step::Skip, "{stage:?}");
        }
    }

    /// Returns the places for a lookup in the cluster `east`, which is mapped to `west`. The config also has `north`.
    /// A place that need not answer ends in `?`. `is_mirrored` is `None` if asking Ceph would be a wasted round trip.
    fn places(history: PoolHistory, found: InOwnPools, markers: &[&str], is_mirrored: Option<bool>) -> String {
        let cluster = |name: &str| ClusterId::new(name).unwrap();
        let mut forwardings = Vec::new();
        for marker in markers {
            let (name, _) = marker.split_once('/').unwrap();
            forwardings.push(Forwarding {
                marker: *marker,
                cluster: cluster(name),
                is_in_this_cluster: name == "east",
            });
        }
        let situation = Situation {
            this_cluster: cluster("east"),
            history,
            found,
            forwardings,
            related_clusters: vec![cluster("west")],
            configured_clusters: ["east", "north", "west"].map(cluster).to_vec(),
        };
        let mut names = Vec::new();
        for place in places_after_own_pools(situation, || is_mirrored.expect("Ceph was asked without need")) {
            let name = place.marker.unwrap_or(place.cluster.as_str());
            names.push(format!("{name}{}", if place.must_answer { "" } else { "?" }));
        }
        names.join(" ")
    }

    #[test]
    fn other_pools_and_clusters_are_searched_in_a_fixed_order() {
        use InOwnPools::{Copy, Nothing, UnknownImage};
        use PoolHistory::{Gone, Intact, Replaced};

        let markers = ["west/hdd", "east/ssd", "west/ssd"];
        let cases: [(_, _, &[&str], _, _); 14] = [
            (Intact, Nothing, &[], Some(false), ""),
            (Intact, Nothing, &[], Some(true), "east"),
            (Intact, Nothing, &markers, None, "east/ssd east west/hdd west west/ssd"),
            (Intact, UnknownImage, &[], None, ""),
            (Intact, Copy, &[], None, ""),
            (Intact, Copy, &markers, None, "east/ssd west/hdd west/ssd"),
            (Replaced, Nothing, &[], None, "east west north?"),
            (Replaced, Nothing, &markers, None, "east/ssd east west/hdd west/ssd west north?"),
            (Replaced, UnknownImage, &[], Some(false), "east west"),
            (Replaced, UnknownImage, &[], Some(true), "east? west?"),
            (Replaced, Copy, &[], Some(false), "east west north?"),
            (Replaced, Copy, &[], Some(true), "east? west?"),
            (Replaced, Copy, &markers, Some(true), "east/ssd east? west/hdd west/ssd west?"),
            (Gone, Nothing, &[], None, "east west north"),
        ];
        for (row, (history, found, markers, is_mirrored, expected)) in cases.into_iter().enumerate() {
            assert_eq!(places(history, found, markers, is_mirrored), expected, "row {row}");
        }
    }

    #[test]
    fn a_copy_is_chosen_only_when_no_better_image_exists() {
        let plain = |provenance| Candidate { provenance, is_mirrored: false, has_moved: false, was_staged: false };
        let [original, copy, unknown, unrecorded] =
            [Provenance::Original, Provenance::Copied, Provenance::Unknown, Provenance::Unrecorded].map(plain);
        let mirrored = Candidate { is_mirrored: true, ..copy };
        let moved = Candidate { has_moved: true, ..copy };
        let staged = Candidate { was_staged: true, ..copy };
        for (candidates, expected) in [
            (vec![], Choice::Nothing),
            (vec![copy], Choice::Image(0)),
            (vec![copy, unknown, unrecorded, mirrored, moved, original], Choice::Image(5)),
            (vec![staged, original], Choice::Ambiguous(1, 0)),
            (vec![unrecorded, unknown], Choice::Image(1)),
            (vec![moved, mirrored], Choice::Image(1)),
            (vec![copy, moved], Choice::Image(1)),
            (vec![copy, copy], Choice::Ambiguous(0, 1)),
            (vec![unknown, unknown], Choice::Ambiguous(0, 1)),
            (vec![copy, moved, moved], Choice::Ambiguous(1, 2)),
        ] {
            assert_eq!(choose(&candidates), expected, "{candidates:?}");
        }
    }
}
