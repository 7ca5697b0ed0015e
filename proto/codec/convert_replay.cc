#include "proto/codec/convert_replay.h"

namespace tdserve {

ReplaySettings FromProto(const v1::ReplaySettings& settings, ReplaySettings defaults) {
  if (settings.has_max_rows()) defaults.max_rows = settings.max_rows();
  if (settings.has_alpha()) defaults.alpha = settings.alpha();
  if (settings.has_episode()) defaults.episode = FromProto(settings.episode());
  if (settings.has_min_rows()) defaults.min_rows = settings.min_rows();
  if (settings.has_samples_per_insert())
    defaults.samples_per_insert = settings.samples_per_insert();
  if (settings.has_slack()) defaults.slack = settings.slack();
  return defaults;
}

v1::ReplaySettings ToProto(const ReplaySettings& given) {
  v1::ReplaySettings settings;
  settings.set_max_rows(given.max_rows);
  settings.set_alpha(given.alpha);
  if (given.episode) *settings.mutable_episode() = ToProto(*given.episode);
  settings.set_min_rows(given.min_rows);
  if (given.samples_per_insert) settings.set_samples_per_insert(*given.samples_per_insert);
  settings.set_slack(given.slack);
  return settings;
}

v1::CountReplayResponse ToProto(const ReplayCounts& counts) {
  v1::CountReplayResponse response;
  *response.mutable_settings() = ToProto(counts.settings);
  response.set_rows(counts.rows);
  response.set_inserted(counts.inserted);
  response.set_sampled(counts.sampled);
  response.set_episodes(counts.episodes);
  response.set_max_priority(counts.max_priority);
  response.set_waiting_appends(counts.waiting_appends);
  response.set_waiting_samples(counts.waiting_samples);
  return response;
}

ReplayCounts FromProto(const v1::CountReplayResponse& counts) {
  return {.settings = FromProto(counts.settings(), {}),
          .rows = counts.rows(),
          .inserted = counts.inserted(),
          .sampled = counts.sampled(),
          .episodes = counts.episodes(),
          .max_priority = counts.max_priority(),
          .waiting_appends = counts.waiting_appends(),
          .waiting_samples = counts.waiting_samples()};
}

}  // namespace tdserve
