//! Adoption gives an image that ceph-csi has made a record. From then on, the image is a volume like any other.

pub mod lookups;
pub mod records;
