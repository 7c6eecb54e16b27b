//! The Events that were lately written through this hub, for `kubectl get events` on site.

use std::{collections::VecDeque, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::api::{Encoding, Object, Target, event, patch::PatchType};

/// As long as the API server keeps an Event by default.
const LIFE: Duration = Duration::from_secs(3600);
/// Past this the oldest go, those of pods before the node's.
const BYTE_LIMIT: usize = 192 << 10;
const EVENT_LIMIT: usize = 8 << 10;

struct Recent {
    key: String,
    json: Bytes,
    is_the_nodes: bool,
    at: Instant,
}

/// Oldest first. `None` for a hub that nobody can ask.
#[derive(Default)]
pub struct RecentEvents(Mutex<Option<VecDeque<Recent>>>);

impl RecentEvents {
    /// Nothing is kept before this.
    pub fn enable(&self) {
        self.0.lock().get_or_insert_default();
    }

    /// Takes a create or a patch that has succeeded, or has been spooled.
    pub fn note(&self, target: &Target, content_type: &str, body: &[u8], is_the_nodes: bool) {
        let Some(all) = &mut *self.0.lock() else { return };
        let written = || match PatchType::from_media_type(content_type) {
            Some(patch_type) => {
                let mut event = serde_json::from_slice(&all.iter().find(|old| old.key == target.key())?.json).ok()?;
                patch_type.apply(&mut event, &serde_json::from_slice(body).ok()?).ok().map(|()| event)
            }
            None => {
                let encoding = Encoding::from_media_type(content_type)?;
                event::read(&target.resource, encoding, &Object::with_generated_name(encoding, body).ok()?).ok()
            }
        };
        let event = (body.len() <= EVENT_LIMIT).then(written).flatten();
        let Some(mut event) = event.filter(|event: &Value| event["metadata"]["name"].is_string()) else { return };
        event["metadata"]["namespace"] = json!(target.namespace);
        let key = Object::key_of(&target.namespace, event["metadata"]["name"].as_str().unwrap_or_default());
        all.retain(|old| old.key != key && old.at.elapsed() < LIFE);
        let json = Bytes::copy_from_slice(event.to_string().as_bytes());
        all.push_back(Recent { key, json, is_the_nodes, at: Instant::now() });
        while all.iter().map(|event| event.json.len()).sum::<usize>() > BYTE_LIMIT {
            all.remove(all.iter().position(|event| !event.is_the_nodes).unwrap_or(0));
        }
    }

    /// As a JSON array.
    pub fn to_json(&self) -> Vec<u8> {
        let all = self.0.lock();
        let current = all.iter().flatten().filter(|event| event.at.elapsed() < LIFE);
        [b"[", &*Vec::from_iter(current.map(|event| &*event.json)).join(&b','), b"]"].concat()
    }
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;

    #[test]
    fn a_patch_changes_its_event_and_a_flood_of_a_pods_pushes_out_none_of_the_nodes() {
        let events = RecentEvents::default();
        let note = |path: &str, content_type, body: Value, is_the_nodes| {
            let uri = format!("/api/v1/namespaces/a/events{path}").parse().unwrap();
            let target = Target::parse(&Method::POST, &uri).unwrap().unwrap();
            events.note(&target, content_type, body.to_string().as_bytes(), is_the_nodes);
        };
        let create = |name: &str, of_node| note("", "application/json", json!({"metadata": {"name": name}}), of_node);
        create("unkept", true);
        events.enable();
        create("own", true);
        note("/own", "application/strategic-merge-patch+json", json!({"count": 2}), true);
        note("/own", "application/merge-patch+json", json!({"metadata": 1}), true);
        (0..1000).for_each(|n| create(&format!("{n:0200}"), false));
        let all: Vec<Value> = serde_json::from_slice(&events.to_json()).unwrap();
        assert_eq!((&all[0]["metadata"]["name"], &all[0]["count"]), (&json!("own"), &json!(2)));
        assert!(all.len() > 100 && all.len() < 1000);
    }
}
