//! Fetches topic ids, which distinguish a topic from an earlier, deleted topic of the same name.
#![allow(
    unsafe_code,
    reason = "librdkafka has the id, and the crate `rdkafka` has no safe way to ask for it"
)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_int};

use rdkafka::bindings as sys;
use rdkafka::consumer::Consumer;
use rdkafka::types::RDKafkaRespErr;

use super::client::Cluster;
use crate::service::REQUEST_TIMEOUT;

/// A topic's UUID, as its high and its low 64 bits.
pub(super) type TopicId = [i64; 2];

/// Returns the id of each of these topics that exists, or `None` if the cluster does not answer.
/// Brokers before Kafka 2.8 have no ids.
pub(super) fn fetch_topic_ids(
    cluster: &Cluster,
    topics: &BTreeSet<&str>,
) -> Option<BTreeMap<String, TopicId>> {
    let names: Vec<_> = topics
        .iter()
        .filter_map(|&topic| CString::new(topic).ok())
        .collect();
    if names.is_empty() {
        return Some(BTreeMap::new());
    }
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let client = cluster.client.client().native_ptr();
    // SAFETY: The client and the names outlive the block. Each object that is created here is
    // destroyed once, after its last use. librdkafka copies the names, and keeps its own reference
    // to the queue for an answer that comes too late.
    unsafe {
        let collection =
            sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let queue = sys::rd_kafka_queue_new(client);
        sys::rd_kafka_DescribeTopics(client, collection, std::ptr::null(), queue);
        let event = sys::rd_kafka_queue_poll(queue, REQUEST_TIMEOUT.as_millis() as c_int);
        let mut ids = None;
        if !event.is_null() {
            ids = ids_from_event(event);
            sys::rd_kafka_event_destroy(event);
        }
        sys::rd_kafka_queue_destroy(queue);
        sys::rd_kafka_TopicCollection_destroy(collection);
        ids
    }
}

/// Copies the ids out of the answer to `DescribeTopics`. Returns `None` if the request failed.
///
/// # Safety
///
/// `event` must be a live librdkafka event.
unsafe fn ids_from_event(event: *mut sys::rd_kafka_event_t) -> Option<BTreeMap<String, TopicId>> {
    // SAFETY: The descriptions, and their names and ids, belong to the event. Each is copied
    // before this function returns.
    unsafe {
        let result = sys::rd_kafka_event_DescribeTopics_result(event);
        if result.is_null()
            || sys::rd_kafka_event_error(event) != RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR
        {
            return None;
        }
        let mut count = 0;
        let descriptions = sys::rd_kafka_DescribeTopics_result_topics(result, &raw mut count);
        let mut ids = BTreeMap::new();
        for index in 0..count {
            let description = *descriptions.add(index);
            if !sys::rd_kafka_TopicDescription_error(description).is_null() {
                continue;
            }
            let uuid = sys::rd_kafka_TopicDescription_topic_id(description);
            let id = [
                sys::rd_kafka_Uuid_most_significant_bits(uuid),
                sys::rd_kafka_Uuid_least_significant_bits(uuid),
            ];
            let name = CStr::from_ptr(sys::rd_kafka_TopicDescription_name(description));
            // The id is zero if the broker has no topic ids.
            if id != [0, 0] {
                ids.insert(name.to_string_lossy().into_owned(), id);
            }
        }
        Some(ids)
    }
}
