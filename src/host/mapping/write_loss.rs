//! Decides whether a workload's unwritten data may be discarded. This file does no I/O.

/// Whether the writes that the kernel still holds for a device can reach the image.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PendingWrites {
    /// A flush has failed, but the device answers reads.
    RefusedForNow,
    /// The daemon has died, but a new daemon may still be started.
    AwaitingDaemon,
    /// The device is dead, or the writes must never reach the image, for example because the node is fenced.
    Unsavable,
}

impl PendingWrites {
    /// Classifies the pending writes of a device after a flush has failed.
    pub fn on_device(has_daemon: bool, answers_reads: bool) -> Self {
        if has_daemon && answers_reads { Self::RefusedForNow } else { Self::Unsavable }
    }

    /// Returns whether the writes may be discarded. `is_forced` is the unmap option `force`.
    pub fn may_be_discarded(self, is_forced: bool) -> bool {
        is_forced || self == Self::Unsavable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_given_up_only_by_force_or_when_nothing_can_save_them() {
        for (writes, without_force) in [
            (PendingWrites::on_device(true, true), false),
            (PendingWrites::on_device(true, false), true),
            (PendingWrites::on_device(false, false), true),
            (PendingWrites::AwaitingDaemon, false),
        ] {
            assert_eq!([false, true].map(|force| writes.may_be_discarded(force)), [without_force, true], "{writes:?}");
        }
    }
}
